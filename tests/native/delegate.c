/* A stand-in for an exclusive accelerator's external delegate. It takes a graph's first op, does
 * nothing for it, and counts what a test wants to know. The structs begin as TFLite's do. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

atomic_int open_handles, runs, inside, overlaps;

typedef struct { int size, data[1]; } Nodes;
typedef struct {
  void *init, *free;
  int (*prepare)(void *, void *), (*invoke)(void *, void *);
  void *profiling_string;
  int32_t builtin_code;
  const char *custom_name;
  int version;
  void *later_fields[8];
} Registration;
typedef struct Context {
  void *earlier_fields[8];
  int (*replace_nodes)(struct Context *, Registration, const Nodes *, void *);
} Context;
typedef struct Delegate {
  void *data;
  int (*prepare)(Context *, struct Delegate *);
  void *buffer_functions[3];
  int64_t allows_dynamic_tensors;
  void *later_fields[4];
} Delegate;

static int prepare_node(void *context, void *node) { return 0; }

static int invoke(void *context, void *node) {
  overlaps += inside++ > 0;
  usleep(200);
  inside--, runs++;
  return 0;
}

static int prepare(Context *context, Delegate *delegate) {
  Registration kernel = {.prepare = prepare_node, .invoke = invoke, .custom_name = "stand-in"};
  return delegate->data ? 0 : context->replace_nodes(context, kernel, &(Nodes){1, {0}}, delegate);
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count,
                                        void (*report)(const char *)) {
  if (open_handles || (count && !strcmp(values[0], "unplugged"))) {
    report("no free device");
    return NULL;
  }
  open_handles++;
  Delegate *delegate = calloc(1, sizeof *delegate);
  delegate->data = count && !strcmp(values[0], "idle") ? delegate : NULL;
  delegate->prepare = prepare;
  delegate->allows_dynamic_tensors = 1;
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) {
  open_handles--;
  free(delegate);
}
