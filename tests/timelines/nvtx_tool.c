// A tool for NVTX that prints each range, as "nvtx THREAD push NAME" and "nvtx THREAD pop".
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>

enum { kCallbacks = 1, kCore = 1, kRangePushA = 9, kRangePop = 11 };

typedef void (*Function)(void);

struct Callbacks {
  size_t size;
  int (*functions_of)(int module, Function*** table, unsigned* count);
};

static int push(const char* name) { return dprintf(1, "nvtx %lu push %s\n", pthread_self(), name); }
static int pop(void) { return dprintf(1, "nvtx %lu pop\n", pthread_self()); }

int InitializeInjectionNvtx2(const void* (*export_table)(unsigned id)) {
  const struct Callbacks* callbacks = export_table(kCallbacks);
  Function** table;
  unsigned count;
  if (!callbacks->functions_of(kCore, &table, &count)) return 0;
  *table[kRangePushA] = (Function)push;
  *table[kRangePop] = (Function)pop;
  return 1;
}
