// One thread takes one matrix: a softmax of each row, and then columns and rows in turn.
const uint first = thread_position_in_grid.x * SIDE * SIDE;
const float guard = eps[0];
float cells[SIDE * SIDE];
for (int row = 0; row < SIDE * SIDE; row += SIDE) {
  float highest = scores[first + row];
  for (int c = 1; c < SIDE; ++c) highest = metal::max(highest, scores[first + row + c]);
  float total = 0.0f;
  for (int c = 0; c < SIDE; ++c) {
    cells[row + c] = metal::precise::exp(scores[first + row + c] - highest);
    total += cells[row + c];
  }
  for (int c = 0; c < SIDE; ++c) cells[row + c] = cells[row + c] / total + guard;
}
for (int pass = 1; pass < 2 * ITERATIONS; ++pass) {
  const int along = pass % 2 == 1 ? SIDE : 1;
  const int between = pass % 2 == 1 ? 1 : SIDE;
  for (int line = 0; line < SIDE; ++line) {
    float total = guard;
    for (int c = 0; c < SIDE; ++c) total += cells[line * between + c * along];
    for (int c = 0; c < SIDE; ++c) cells[line * between + c * along] /= total;
  }
}
for (int cell = 0; cell < SIDE * SIDE; ++cell) normalised[first + cell] = cells[cell];
