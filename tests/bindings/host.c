/* host_c MODEL.pt2 SETTINGS OUT: 20 updates from C99, on the data that host.f90 and the driver make
 * too. */

#include <stdio.h>
#include <torchloop.h>

enum { ROWS = 8 };

static int failed(void) { return fprintf(stderr, "%s\n", tl_last_error()) != 0; }

int main(int argc, char** argv) {
  float x[ROWS][3], y[ROWS][2];
  const tl_array in = {.data = x, .type = TL_FLOAT32, .rank = 2, .shape = {ROWS, 3}};
  const tl_array out = {.data = y, .type = TL_FLOAT32, .rank = 2, .shape = {ROWS, 2}};
  tl_trainer trainer = NULL;
  double loss = 0;
  if (argc != 4 || tl_trainer_create(&trainer, argv[1], argv[2], NULL) != 0) return failed();
  for (int update = 0; update < 20; ++update) {
    for (int i = 0; i < 3 * ROWS; ++i) x[i / 3][i % 3] = (float)((7 * i + 3 * update) % 17 - 8) / 8;
    for (int i = 0; i < 2 * ROWS; ++i) y[i / 2][i % 2] = (float)((5 * i + update) % 13 - 6) / 8;
    if (tl_trainer_step(trainer, &in, 1, &out, 1, &loss) != 0) return failed();
  }
  if (tl_trainer_write_model(trainer, argv[3]) != 0 || tl_trainer_destroy(trainer) != 0)
    return failed();
  return printf("%.17g\n", loss) < 0;
}
