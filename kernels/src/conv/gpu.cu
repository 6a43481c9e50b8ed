// The three convolution kernels as one tiled matrix product, whose operands are gathered with no copy of the images.
//
// A view says how large the product is and where its elements lie. The grid is tiles, then parts, then episodes.

constexpr int PADDING = SIDE / 2, OUT_HEIGHT = div_ceil(HEIGHT, STRIDE), OUT_WIDTH = div_ceil(WIDTH, STRIDE);
constexpr int INPUT_LEN = HEIGHT * WIDTH * INPUTS, OUT_PIXELS = OUT_HEIGHT * OUT_WIDTH, TAPS = SIDE * SIDE * INPUTS;

// An offset, unless the element is padding or past an edge.
struct Place {
  int offset;
  bool present;
};

// What a row of the kernel multiplies for an output pixel.
__device__ Place in_patch(unsigned pixel, unsigned tap) {
  const int y = pixel / OUT_WIDTH % OUT_HEIGHT * STRIDE - PADDING, x = pixel % OUT_WIDTH * STRIDE - PADDING;
  const int down = tap / (SIDE * INPUTS), along = tap % (SIDE * INPUTS);
  const int corner = pixel / OUT_PIXELS * INPUT_LEN + (y * WIDTH + x) * INPUTS;
  return {corner + (down * WIDTH * INPUTS + along), unsigned(y + down) < HEIGHT && unsigned(x + along / INPUTS) < WIDTH};
}

struct OutputView {
  static constexpr int COLUMNS = OUTPUTS, LEFT_RUN = INPUTS;
  static constexpr bool LEFT_BY_ROW = true, RIGHT_BY_COLUMN = false;
  int rows, first = 0, last = TAPS;
  const float *left, *right;
  float* result;

  __device__ OutputView(const float* input, const float* kernel, float* output, int images) : rows(images * OUT_PIXELS) {
    left = input + size_t(blockIdx.z) * images * INPUT_LEN;
    right = kernel + size_t(blockIdx.z) * TAPS * OUTPUTS;
    result = output + size_t(blockIdx.z) * rows * OUTPUTS;
  }
  __device__ Place in_left(int row, int step) const { return in_patch(row, step); }
  __device__ Place in_right(int column, int step) const { return {step * OUTPUTS + column, true}; }
  __device__ Place in_result(int row) const { return {row * OUTPUTS, true}; }
};

// Each part sums over a run of the pixels, into a kernel of its own.
struct KernelView {
  static constexpr int COLUMNS = OUTPUTS, LEFT_RUN = INPUTS;
  static constexpr bool LEFT_BY_ROW = false, RIGHT_BY_COLUMN = false;
  int rows = TAPS, first, last;
  const float *left, *right;
  float* result;

  __device__ KernelView(const float* output, const float* input, float* kernels, int images) {
    const int pixels = images * OUT_PIXELS, each = div_ceil(pixels, gridDim.y * TILE_DEPTH) * TILE_DEPTH;
    first = blockIdx.y * each, last = min(first + each, pixels);
    left = input + size_t(blockIdx.z) * images * INPUT_LEN;
    right = output + size_t(blockIdx.z) * pixels * OUTPUTS;
    result = kernels + (size_t(blockIdx.z) * gridDim.y + blockIdx.y) * TAPS * OUTPUTS;
  }
  __device__ Place in_left(int row, int step) const { return in_patch(step, row); }
  __device__ Place in_right(int column, int step) const { return {step * OUTPUTS + column, true}; }
  __device__ Place in_result(int row) const { return {row * OUTPUTS, true}; }
};

// Each part has the input pixels of one remainder by the stride, which the same taps reach.
struct InputView {
  static constexpr int COLUMNS = INPUTS, LEFT_RUN = OUTPUTS;
  static constexpr bool LEFT_BY_ROW = true, RIGHT_BY_COLUMN = true;
  int rows, first = 0, last;
  const float *left, *right;
  float* result;
  unsigned top = blockIdx.y / STRIDE % STRIDE, leftmost = blockIdx.y % STRIDE, across = taps_from(leftmost);

  __device__ InputView(const float* kernel, const float* output, float* input, int images) : rows(images * OUT_PIXELS) {
    last = taps_from(top) * across * OUTPUTS;
    across = max(across, 1u);
    left = output + size_t(blockIdx.z) * rows * OUTPUTS;
    right = kernel + size_t(blockIdx.z) * TAPS * OUTPUTS;
    result = input + size_t(blockIdx.z) * images * INPUT_LEN;
  }
  __device__ static unsigned taps_from(unsigned remainder) { return div_ceil(SIDE - (remainder + PADDING) % STRIDE, STRIDE); }
  __device__ Place in_left(unsigned row, unsigned step) const {
    const int down = (top + PADDING) / STRIDE - step / OUTPUTS / across;
    const int along = (leftmost + PADDING) / STRIDE - step / OUTPUTS % across;
    return {int(row * OUTPUTS + ((down * OUT_WIDTH + along) * OUTPUTS + step % OUTPUTS)),
            row / OUT_WIDTH % OUT_HEIGHT + down < OUT_HEIGHT && row % OUT_WIDTH + along < OUT_WIDTH};
  }
  __device__ Place in_right(int column, unsigned step) const {
    const int y = (top + PADDING) % STRIDE + step / OUTPUTS / across * STRIDE;
    const int x = (leftmost + PADDING) % STRIDE + step / OUTPUTS % across * STRIDE;
    return {int(((y * SIDE + x) * INPUTS + column) * OUTPUTS + step % OUTPUTS), true};
  }
  __device__ Place in_result(unsigned row) const {
    const int y = row / OUT_WIDTH % OUT_HEIGHT * STRIDE + top, x = row % OUT_WIDTH * STRIDE + leftmost;
    return {int(row / OUT_PIXELS * INPUT_LEN + (y * WIDTH + x) * INPUTS), y < HEIGHT && x < WIDTH};
  }
};

// Some steps of the `LINES` rows or columns of an operand, laid out as in the tensor, where they come in runs of `RUN`.
template <int LINES, bool BY_LINE, int RUN>
struct alignas(16) Tile {
  static constexpr int OUTER = BY_LINE ? LINES : TILE_DEPTH, INNER = BY_LINE ? TILE_DEPTH : LINES, AT_ONCE = RUN % 4 ? 1 : 4;
  // The spare values put the elements of a fragment in different banks.
  float values[OUTER][INNER + (BY_LINE ? 4 : 8)];

  __device__ float at(int line, int step) const { return BY_LINE ? values[line][step] : values[step][line]; }

  template <class Locate>
  __device__ void start_filling(const float* tensor, int line, int lines, int step, int steps, Locate locate) {
    constexpr int ACROSS = INNER / AT_ONCE, DOWN = THREADS / ACROSS;
    static_assert(THREADS % ACROSS == 0);
    const int inner = threadIdx.x % ACROSS * AT_ONCE;
    UNROLL for (int round = 0; round < div_ceil(OUTER, DOWN); round++) {
      const int outer = threadIdx.x / ACROSS + round * DOWN;
      if (OUTER % DOWN != 0 && outer >= OUTER) break;
      const int own_line = line + (BY_LINE ? outer : inner), own_step = step + (BY_LINE ? inner : outer);
      const Place place = locate(own_line, own_step);
      const bool present = place.present && own_line < lines && own_step < steps;
      start_copy<AT_ONCE>(&values[outer][inner], tensor + (present ? place.offset : 0), present);
    }
  }
};

template <class View>
__device__ void product(const View view) {
  constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS, DOWN = WARP_ROWS / 16, ACROSS = WARP_COLUMNS / 8;
  constexpr int COLUMNS = View::COLUMNS, TILES_ACROSS = div_ceil(COLUMNS, TILE_COLUMNS);
  using Left = Tile<TILE_ROWS, View::LEFT_BY_ROW, View::LEFT_RUN>;
  using Right = Tile<TILE_COLUMNS, View::RIGHT_BY_COLUMN, OUTPUTS>;
  // As many tiles are on their way as fit in the shared memory that every GPU gives a block.
  constexpr int STAGES = 48 * 1024 / (sizeof(Left) + sizeof(Right));
  __shared__ Left lefts[STAGES];
  __shared__ Right rights[STAGES];

  const int top = blockIdx.x / TILES_ACROSS * TILE_ROWS, leftmost = blockIdx.x % TILES_ACROSS * TILE_COLUMNS;
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int warp_top = warp / WARPS_ACROSS * WARP_ROWS, warp_left = warp % WARPS_ACROSS * WARP_COLUMNS;
  const auto start_filling = [&](int stage, int step) {
    if (step < view.last) {
      lefts[stage].start_filling(view.left, top, view.rows, step, view.last, [&](int l, int s) { return view.in_left(l, s); });
      rights[stage].start_filling(view.right, leftmost, COLUMNS, step, view.last, [&](int l, int s) { return view.in_right(l, s); });
    }
    close_group_of_copies();
  };

  for (int stage = 0; stage < STAGES - 1; stage++) start_filling(stage, view.first + stage * TILE_DEPTH);
  float totals[DOWN][ACROSS][4] = {};
  for (int step = view.first, stage = 0; step < view.last; step += TILE_DEPTH, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    await_copies<STAGES - 2>();
    __syncthreads();
    start_filling(stage > 0 ? stage - 1 : STAGES - 1, step + (STAGES - 1) * TILE_DEPTH);

    // A tensor core rounds its sum towards zero, so it is given only short sums.
    float sums[DOWN][ACROSS][4] = {};
    UNROLL for (int k = 0; k < TILE_DEPTH; k += 8) {
      Fragment<4> a[DOWN];
      Fragment<2> b[ACROSS];
      UNROLL for (int i = 0; i < DOWN * 4; i++) {
        a[i / 4].set(i % 4, lefts[stage].at(warp_top + i / 4 * 16 + i % 2 * 8 + group, k + i % 4 / 2 * 4 + member));
      }
      UNROLL for (int j = 0; j < ACROSS * 2; j++) {
        b[j / 2].set(j % 2, rights[stage].at(warp_left + j / 2 * 8 + group, k + j % 2 * 4 + member));
      }
      UNROLL for (int term = 0; term < 3; term++) {
        UNROLL for (int n = 0; n < DOWN * ACROSS; n++) {
          const int i = n / ACROSS, j = n % ACROSS;
          multiply_add(sums[i][j], term == 0 ? a[i].tail : a[i].head, term == 1 ? b[j].tail : b[j].head);
        }
      }
    }
    UNROLL for (int n = 0; n < DOWN * ACROSS * 4; n++) totals[n / 4 / ACROSS][n / 4 % ACROSS][n % 4] += sums[n / 4 / ACROSS][n / 4 % ACROSS][n % 4];
  }

  UNROLL for (int i = 0; i < DOWN * 2; i++) {
    const int row = top + warp_top + i * 8 + group;
    const Place place = view.in_result(row);
    if (row >= view.rows || !place.present) continue;
    UNROLL for (int j = 0; j < ACROSS; j++) {
      const int column = leftmost + warp_left + j * 8 + member * 2;
      const float2 pair = {totals[i / 2][j][i % 2 * 2], totals[i / 2][j][i % 2 * 2 + 1]};
      float* const to = view.result + place.offset + column;
      if (COLUMNS % 2 == 0 && column < COLUMNS) *reinterpret_cast<float2*>(to) = pair;
      if (COLUMNS % 2 == 1 && column < COLUMNS) to[0] = pair.x;
      if (COLUMNS % 2 == 1 && column + 1 < COLUMNS) to[1] = pair.y;
    }
  }
}

// `OPERAND` counts as the enum `Operand` does.
KERNEL partial(const float* a, const float* b, float* result, int images) {
#if OPERAND == 0
  product(InputView(a, b, result, images));
#elif OPERAND == 1
  product(KernelView(a, b, result, images));
#else
  product(OutputView(a, b, result, images));
#endif
}
