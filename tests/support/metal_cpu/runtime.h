// What the scheduler (threads.c) and the memory checks (memory.c) share.

#include <stddef.h>
#include <stdint.h>

enum { SIMD_WIDTH = 32, MOST_THREADS = 256 };
enum { MEM_DEVICE = 1, MEM_THREADGROUP = 2 };

struct thread_ids {
  uint32_t position_in_grid[3];
  uint32_t threads_per_grid[3];
};

// Where the running thread stands. Two accesses by different threads are ordered only if they are
// in one group, and a barrier for that kind of memory lies between them.
struct moment {
  int32_t thread;
  int32_t group;
  int32_t device_barriers;
  int32_t threadgroup_barriers;
};
extern struct moment now;

// Ends the launch with this message.
_Noreturn void fault(const char* format, ...);

void forget_threadgroup_memory(void);
void require_outputs_written(void);
