// Runs a grid, one threadgroup at a time. Threads are fibres, which give way at each barrier and
// SIMD exchange, so both behave as on a GPU and any disagreement about them is seen.

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "runtime.h"

enum { STACK_BYTES = 256 * 1024 };
enum state { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };

static struct fibre {
  jmp_buf start, resume;
  int started;
  enum state state;
  int line, argument;  // Of the call that it waits in. The argument is a mask or barrier flags.
  float offered, received;
  struct thread_ids ids;
} fibres[MOST_THREADS];

struct moment now;
static struct fibre* running;
static jmp_buf scheduler, launch_ended;
static void (*kernel)(void**, const struct thread_ids*);
static void** buffers;
static char message[512];

void fault(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  _longjmp(launch_ended, 1);
}

static void wait_for_others(enum state state, int argument, int line) {
  running->state = state;
  running->argument = argument;
  running->line = line;
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

void checker_barrier(int flags, int line) { wait_for_others(AT_BARRIER, flags, line); }

float checker_shuffle_xor(float value, int mask, int line) {
  running->offered = value;
  wait_for_others(AT_SHUFFLE, mask, line);
  return running->received;
}

static void fibre_main(void) {
  if (_setjmp(running->start)) {
    kernel(buffers, &running->ids);
    running->state = FINISHED;
  }
  _longjmp(scheduler, 1);
}

// A context switch makes a system call, so it is used only to reach each stack once.
__attribute__((constructor)) static void make_fibres(void) {
  for (running = fibres; running < fibres + MOST_THREADS; ++running) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&context, fibre_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

static void run_until_it_waits(struct fibre* fibre) {
  running = fibre;
  now.thread = fibre->ids.position_in_grid[0];
  if (!_setjmp(scheduler)) _longjmp(fibre->started++ ? fibre->resume : fibre->start, 1);
}

static void require_same_call(const struct fibre* a, const struct fibre* b, const char* kind) {
  if (a->state != b->state || (a->state != FINISHED && a->line != b->line)) {
    fault("divergent %s: threads %u and %u do not reach the same one", kind,
          a->ids.position_in_grid[0], b->ids.position_in_grid[0]);
  }
}

// Until each lane has finished or waits at a barrier.
static void run_simd_group(struct fibre* lanes, int count) {
  for (;;) {
    const struct fibre* shuffling = NULL;
    for (int lane = 0; lane < count; ++lane) {
      run_until_it_waits(&lanes[lane]);
      if (lanes[lane].state == AT_SHUFFLE) shuffling = &lanes[lane];
    }
    if (!shuffling) return;
    for (int lane = 0; lane < count; ++lane) {
      require_same_call(&lanes[lane], shuffling, "SIMD exchange");
      const int other = lane ^ lanes[lane].argument;
      if (other >= count) fault("SIMD exchange with lane %d, which does not exist", other);
      lanes[lane].received = lanes[other].offered;
    }
  }
}

static void run_threadgroup(int first, int count, int grid) {
  forget_threadgroup_memory();
  for (int i = 0; i < count; ++i) {
    fibres[i].started = 0;
    fibres[i].state = READY;
    fibres[i].ids = (struct thread_ids){{first + i, 0, 0}, {grid, 1, 1}};
  }
  while (fibres[0].state != FINISHED) {
    for (int i = 0; i < count; i += SIMD_WIDTH) {
      run_simd_group(&fibres[i], count - i < SIMD_WIDTH ? count - i : SIMD_WIDTH);
    }
    for (int i = 0; i < count; ++i) require_same_call(&fibres[i], &fibres[0], "barrier");
    now.device_barriers += (fibres[0].argument & MEM_DEVICE) != 0;
    now.threadgroup_barriers += (fibres[0].argument & MEM_THREADGROUP) != 0;
  }
}

// Returns what went wrong, or NULL. As in Metal, the last group is smaller, not padded.
const char* checker_launch(void* entry, void** arguments, int grid, int group) {
  kernel = entry;
  buffers = arguments;
  if (_setjmp(launch_ended)) return message;
  if (group > MOST_THREADS) fault("a threadgroup of %d is too large for some chips", group);
  for (now.group = 0; (long)now.group * group < grid; ++now.group) {
    const int first = now.group * group;
    run_threadgroup(first, grid - first < group ? grid - first : group, grid);
  }
  require_outputs_written();
  return NULL;
}
