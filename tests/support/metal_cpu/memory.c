// Checks every load and store, which clang reports through its sanitizer hooks. Each buffer sits in
// the middle of its own slot of reserved addresses, so a stray index is traced to its buffer.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

enum { SLOTS = 40, MOST_BUFFERS = 31, THREADGROUP_LIMIT = 32 * 1024 };
enum kind { INPUT, OUTPUT, SHARED };
enum { NOBODY = -1, SEVERAL = -2 };
static const size_t SLOT_BYTES = 1ul << 37;

struct access {
  int32_t thread, group, barriers;
};

struct element {
  struct access write, read;
};

static struct region {
  char name[64];
  enum kind kind;
  char* start;
  size_t count, element_size;
  struct element* elements;
} regions[SLOTS];

static char* arena;
static int region_count;

__attribute__((constructor)) static void reserve_addresses(void) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  arena = mmap(NULL, SLOTS * SLOT_BYTES, PROT_NONE, flags, -1, 0);
}

static void forget(struct region* region) {
  memset(region->elements, 0xff, region->count * sizeof(struct element));  // All NOBODY.
}

// Returns where the buffer's bytes go, or NULL if there is no room for it.
void* checker_add_buffer(const char* name, size_t count, size_t element_size, int kind) {
  if (arena == MAP_FAILED || region_count == (kind == SHARED ? SLOTS : MOST_BUFFERS)) return NULL;
  struct region* region = &regions[region_count];
  *region = (struct region){.kind = kind, .count = count, .element_size = element_size};
  snprintf(region->name, sizeof region->name, "%s", name);
  region->start = arena + region_count++ * SLOT_BYTES + SLOT_BYTES / 2;
  if (mprotect(region->start, count * element_size, PROT_READ | PROT_WRITE)) return NULL;
  if (kind != INPUT) {
    region->elements = malloc(count * sizeof(struct element));
    forget(region);
  }
  return region->start;
}

void checker_remove_buffers(void) {
  while (region_count) free(regions[--region_count].elements);
}

void* checker_threadgroup_memory(const char* name, size_t count, size_t element_size) {
  size_t bytes = count * element_size;
  for (struct region* region = regions; region < regions + region_count; ++region) {
    if (region->kind != SHARED) continue;
    if (!strcmp(region->name, name)) return region->start;
    bytes += region->count * region->element_size;
  }
  if (bytes > THREADGROUP_LIMIT) fault("%zu bytes of threadgroup memory are too many", bytes);
  return checker_add_buffer(name, count, element_size, SHARED);
}

void forget_threadgroup_memory(void) {
  for (struct region* region = regions; region < regions + region_count; ++region) {
    if (region->kind == SHARED) forget(region);
  }
}

void require_outputs_written(void) {
  for (struct region* region = regions; region < regions + region_count; ++region) {
    for (size_t i = 0; region->kind == OUTPUT && i < region->count; ++i) {
      if (region->elements[i].write.thread == NOBODY) {
        fault("%s[%zu] is never written", region->name, i);
      }
    }
  }
}

// Holds whatever order the threads happened to run in.
static int unordered(struct access earlier, struct access later) {
  if (earlier.thread == NOBODY || earlier.thread == later.thread) return 0;
  return earlier.group != later.group || earlier.barriers == later.barriers;
}

static void track(struct region* region, size_t index, int writes) {
  struct element* element = &region->elements[index];
  const int barriers = region->kind == SHARED ? now.threadgroup_barriers : now.device_barriers;
  struct access access = {now.thread, now.group, barriers};
  if (!writes && element->write.thread == NOBODY) {
    fault("%s[%zu] is read before it is written", region->name, index);
  }
  if (unordered(element->write, access) || (writes && unordered(element->read, access))) {
    fault("race on %s[%zu], seen by thread %d", region->name, index, now.thread);
  }
  if (!writes && unordered(element->read, access)) access.thread = SEVERAL;
  *(writes ? &element->write : &element->read) = access;
}

static void check(const char* address, size_t bytes, int writes) {
  const size_t slot = (size_t)(address - arena) / SLOT_BYTES;
  if (slot >= (size_t)region_count) return;  // The thread's own stack, or the program's constants.
  struct region* region = &regions[slot];
  const long offset = address - region->start, size = region->element_size;
  if (offset < 0 || offset + bytes > region->count * size) {
    fault("out of bounds: thread %d %s %s[%ld], which has %zu", now.thread,
          writes ? "writes" : "reads", region->name, offset / size, region->count);
  }
  if (region->kind == INPUT) {
    if (writes) fault("thread %d writes to the input %s", now.thread, region->name);
    return;
  }
  for (long at = offset; at < offset + (long)bytes; at += size) track(region, at / size, writes);
}

#define HOOKS(bytes)                                                      \
  void __sanitizer_cov_load##bytes(char* address) { check(address, bytes, 0); } \
  void __sanitizer_cov_store##bytes(char* address) { check(address, bytes, 1); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

// Clang copies whole structs by these; the kernel is linked so that they come here.
void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  check(from, bytes, 0);
  check(to, bytes, 1);
  return memcpy(to, from, bytes);
}

void* __wrap_memset(void* to, int value, size_t bytes) {
  check(to, bytes, 1);
  return memset(to, value, bytes);
}

#define UNDEFINED(name, what) \
  void __ubsan_handle_##name##_minimal(void) { fault(what " in thread %d", now.thread); }
UNDEFINED(out_of_bounds, "out of bounds of a local array")
UNDEFINED(add_overflow, "integer overflow")
UNDEFINED(sub_overflow, "integer overflow")
UNDEFINED(mul_overflow, "integer overflow")
UNDEFINED(negate_overflow, "integer overflow")
UNDEFINED(divrem_overflow, "division by zero")
UNDEFINED(shift_out_of_bounds, "a shift that is too wide")
