/* counted MODEL.pt2 ROWS: prints the allocations and locks of a first prediction, and of 1,000
 * later ones. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <torchloop.h>

void* __libc_malloc(size_t size);
void* __libc_memalign(size_t alignment, size_t size);

static __thread long count;

void* malloc(size_t size) { return ++count, __libc_malloc(size); }

int posix_memalign(void** made, size_t alignment, size_t size) {
  return ++count, (*made = __libc_memalign(alignment, size)) == NULL;
}

int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static int (*lock)(pthread_mutex_t*);
  if (lock == NULL) *(void**)&lock = dlsym(RTLD_NEXT, "pthread_mutex_lock");
  return ++count, lock(mutex);
}

int main(int argc, char** argv) {
  static float x[512][17], y[512][6];
  const int rows = atoi(argv[argc - 1]);
  const tl_array in = {.data = x, .type = TL_FLOAT32, .rank = 2, .shape = {rows, 17}};
  const tl_array out = {.data = y, .type = TL_FLOAT32, .rank = 2, .shape = {rows, 6}};
  tl_predictor predictor = NULL;
  int status = tl_predictor_create(&predictor, argv[1], "{\"device\": \"cpu\"}");
  for (int calls = 1; calls <= 1000; calls *= 1000) {
    count = 0;
    for (int i = 0; i < calls; ++i) status |= tl_predictor_run(predictor, &in, 1, &out, 1);
    printf("%ld\n", count);
  }
  return status;
}
