/* torchloop for C99: train a PyTorch model and predict with it, inside a running program.
 *
 * Each call returns 0, or else 1, and tl_last_error then has the cause. Bad input changes nothing.
 * A handle serves one thread at a time. With a communicator, all ranks make the same calls of a
 * trainer, but for push, predict, jacobian and counts. docs/fortran.md has the settings. */
#ifndef TORCHLOOP_H
#define TORCHLOOP_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum tl_type { TL_FLOAT32 = 1, TL_FLOAT64, TL_INT8, TL_INT16, TL_INT32, TL_INT64 } tl_type;
enum { TL_MAX_RANK = 15 };

/* The caller's memory, as in {.data = x, .type = TL_FLOAT32, .rank = 2, .shape = {rows, 3}}. */
typedef struct tl_array {
  void* data;
  int32_t type, rank; /* the type is a tl_type */
  int64_t shape[TL_MAX_RANK];
  int64_t strides[TL_MAX_RANK]; /* in bytes; all 0 for an array with no gaps */
  int32_t in_fortran_order;     /* then the rows are the last dimension, and not the first */
  int32_t on_device;            /* then data is on the model's device, and is used in the order */
  void* stream;                 /* of this stream, such as a cudaStream_t */
} tl_array;

/* `samples` are those that this rank has trained on, and `stored` those in its replay buffer. */
typedef struct tl_counts {
  int64_t updates, steps, samples, stored;
} tl_counts;

typedef struct tl_trainer_handle* tl_trainer;
typedef struct tl_predictor_handle* tl_predictor;

/* The message of this thread's latest failure. */
const char* tl_last_error(void);

/* `settings` is a JSON file, JSON text, or NULL. `comm` points to an MPI_Comm, or is NULL. */
int tl_trainer_create(tl_trainer* made, const char* model, const char* settings, const void* comm);
/* The same for a communicator's Fortran handle. */
int tl_trainer_create_fortran(tl_trainer* made, const char* model, const char* settings,
                              const int* comm);
/* It writes no checkpoint. */
int tl_trainer_destroy(tl_trainer trainer);

/* One update on `inputs` arrays x and `targets` arrays y. `loss` is the mean of all ranks, or NULL.
 */
int tl_trainer_step(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                    int targets, double* loss);
/* The loss in eval mode, with no update. */
int tl_trainer_evaluate(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                        int targets, double* loss);
/* Copies samples into the replay buffer, and takes one update on a batch that is drawn from it. */
int tl_trainer_push(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                    int targets);
int tl_trainer_train(tl_trainer trainer, double* loss);
/* As a predictor does, with the weights of the latest update. */
int tl_trainer_predict(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* y,
                       int outputs);
int tl_trainer_jacobian(tl_trainer trainer, const tl_array* x, int inputs, const tl_array* slopes);
int tl_trainer_counts(tl_trainer trainer, tl_counts* counts);

/* Has checkpoints hold an array, which must stay where it is. It comes before resume. */
int tl_trainer_keep(tl_trainer trainer, const char* name, const tl_array* array);
/* Goes on from the newest checkpoint, if there is one. `found` says so, or is NULL. */
int tl_trainer_resume(tl_trainer trainer, int* found);
int tl_trainer_save(tl_trainer trainer);
/* A .pt2 for predictors, Python and ONNX; or a .pt or .safetensors with the weights alone. */
int tl_trainer_write_model(tl_trainer trainer, const char* path);

/* Of the settings it takes the device, the precision, the weights and "loss": "model". */
int tl_predictor_create(tl_predictor* made, const char* model, const char* settings);
int tl_predictor_destroy(tl_predictor predictor);
/* Fills the arrays y with the model's first so many outputs. */
int tl_predictor_run(tl_predictor predictor, const tl_array* x, int inputs, const tl_array* y,
                     int outputs);
/* Fills slopes[row][output][input], which count the elements of all real arrays in their order. */
int tl_predictor_jacobian(tl_predictor predictor, const tl_array* x, int inputs,
                          const tl_array* slopes);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size) */
#endif
