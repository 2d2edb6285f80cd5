// Four neighbouring threads keep one row of one head's state in registers, a quarter each, and walk
// their sequence's tokens in order. A sum over the row then takes two shuffles.
constexpr int COLUMNS = KEY_DIM / 4;
const int first_column = int(thread_position_in_grid.x) * COLUMNS;
const int row = int(thread_position_in_grid.y);
const int head = int(thread_position_in_grid.z) % HEADS;
const int slot = int(thread_position_in_grid.z) / HEADS;
const int key_head = head / (HEADS / KEY_HEADS);
const int first_cell = (head * VALUE_DIM + row) * KEY_DIM + first_column;
const device float* before = STATE(slot);
device float* after = NEW_STATE(slot);

float cells[COLUMNS];
for (int c = 0; c < COLUMNS; ++c) cells[c] = before[first_cell + c];

const int last = ends[slot];
for (int token = slot == 0 ? 0 : ends[slot - 1]; token < last; ++token) {
  const int gate = token * HEADS + head;
  const int first_key = (token * KEY_HEADS + key_head) * KEY_DIM + first_column;
  const float head_decay = metal::precise::exp(log_decay[gate * DECAYS]);
  float recalled = 0.0f;
  for (int c = 0; c < COLUMNS; ++c) {
    cells[c] *= DECAYS == 1 ? head_decay : metal::precise::exp(log_decay[gate * DECAYS + first_column + c]);
    recalled += cells[c] * keys[first_key + c];
  }
  recalled += simd_shuffle_xor(recalled, 1);
  recalled += simd_shuffle_xor(recalled, 2);

  const float change = strength[gate] * (values[gate * VALUE_DIM + row] - recalled);
  float answer = 0.0f;
  for (int c = 0; c < COLUMNS; ++c) {
    cells[c] += change * keys[first_key + c];
    answer += cells[c] * queries[first_key + c];
  }
  answer += simd_shuffle_xor(answer, 1);
  answer += simd_shuffle_xor(answer, 2);
  if (first_column == 0) outputs[gate * VALUE_DIM + row] = static_cast<T>(answer);
}

for (int c = 0; c < COLUMNS; ++c) after[first_cell + c] = cells[c];
