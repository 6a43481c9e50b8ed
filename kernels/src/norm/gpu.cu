// The fused block and its two derivatives, in the symbols of `derivatives.rs`. Each is some sums and then one pass that writes.
//
// The grid is groups of channels, then parts of the pixels, then episodes. One part does both halves in one launch.
// Several parts take two launches, and in the second each block adds up the parts' sums in the same order.

constexpr int ROWS = THREADS / LANES, PIXELS = WINDOW * WINDOW;
constexpr int CELLS_DOWN = div_ceil(HEIGHT, WINDOW), CELLS_ACROSS = div_ceil(WIDTH, WINDOW);
enum Half { SUMMING = 1, WRITING = 2 };
// The rows of what the forward pass leaves for the others, each `[episodes, channels]`.
enum Kept { MEAN, UNBIASED_VARIANCE, INVERSE_DEVIATION, GAIN, SHIFT };

// A value for each of a thread's channels.
struct alignas(4 * RUN) Values {
  float of[RUN];
  __device__ float& operator[](int c) { return of[c]; }
  __device__ float operator[](int c) const { return of[c]; }
};
#define EACH_CHANNEL UNROLL for (int c = 0; c < RUN; c++)
#define EACH_PIXEL UNROLL for (int i = 0; i < PIXELS; i++)

// The lanes past the last channel repeat its work, so that every thread can reach every barrier.
__device__ int channel() { return min(int(blockIdx.x * LANES + threadIdx.x % LANES) * RUN, CHANNELS - RUN); }
__device__ Values load(const float* tensor, size_t row) { return *reinterpret_cast<const Values*>(tensor + row * CHANNELS + channel()); }
__device__ void store(float* tensor, size_t row, Values values) { *reinterpret_cast<Values*>(tensor + row * CHANNELS + channel()) = values; }
__device__ size_t kept_row(Kept kept) { return kept * gridDim.z + blockIdx.z; }
__device__ bool speaks_for_episode() { return blockIdx.y == 0 && threadIdx.x < LANES; }

// A pooling window, or what an odd side leaves of one, which has no output but counts towards the statistics.
struct Cell {
  size_t corner, output;
  bool tall, wide, measured;

  __device__ Cell(unsigned index, int images, int measured_images) {
    const unsigned image = index / (CELLS_DOWN * CELLS_ACROSS), y = index / CELLS_ACROSS % CELLS_DOWN, x = index % CELLS_ACROSS;
    const size_t own = size_t(blockIdx.z) * images + image;
    corner = own * (HEIGHT * WIDTH) + (y * WIDTH + x) * WINDOW;
    output = own * (HEIGHT / WINDOW * (WIDTH / WINDOW)) + (y * (WIDTH / WINDOW) + x);
    tall = HEIGHT % WINDOW == 0 || y < HEIGHT / WINDOW, wide = WIDTH % WINDOW == 0 || x < WIDTH / WINDOW;
    measured = image < measured_images;
  }
  __device__ bool whole() const { return tall && wide; }
  __device__ bool has(int i) const { return (i / WINDOW == 0 || tall) && (i % WINDOW == 0 || wide); }
  __device__ size_t pixel(int i) const { return corner + i / WINDOW * WIDTH + i % WINDOW; }

  // The pixels less `origin`, and zero for those that it lacks.
  __device__ void read(const float* maps, Values origin, Values (&pixels)[PIXELS]) const {
    EACH_PIXEL pixels[i] = has(i) ? load(maps, pixel(i)) : origin;
    EACH_PIXEL EACH_CHANNEL pixels[i][c] -= origin[c];
  }
};

struct Walk {
  int images, measured, halves;
  float* part_sums;

  __device__ float per_value() const { return measured ? 1 / (float(measured) * HEIGHT * WIDTH) : 0; }

  // Going backwards starts with what the kernel before left in the cache.
  template <class Visit>
  __device__ void each_cell(int first_images, bool backwards, Visit visit) const {
    const int cells = first_images * CELLS_DOWN * CELLS_ACROSS;
    for (int index = blockIdx.y * ROWS + threadIdx.x / LANES; index < cells; index += gridDim.y * ROWS) {
      visit(Cell(backwards ? cells - 1 - index : index, images, measured));
    }
  }

  // Totals what `add` adds to `sums` over the first images of the episode. False if this launch has no more to do.
  template <int N, class Add>
  __device__ bool total(Values (&sums)[N], int first_images, Add add) const {
    const auto row = [](int part, int n) { return (size_t(blockIdx.z) * gridDim.y + part) * N + n; };
    if (halves & SUMMING) {
      each_cell(first_images, true, add);
    } else {
      for (int part = threadIdx.x / LANES; part < gridDim.y; part += ROWS) {
        UNROLL for (int n = 0; n < N; n++) {
          const Values more = load(part_sums, row(part, n));
          EACH_CHANNEL sums[n][c] += more[c];
        }
      }
    }

    __shared__ Values of_warps[THREADS / 32][N][LANES];
    UNROLL for (int n = 0; n < N; n++) {
      UNROLL for (int apart = LANES; apart < 32; apart *= 2) EACH_CHANNEL sums[n][c] += __shfl_xor_sync(~0u, sums[n][c], apart);
      if (threadIdx.x % 32 < LANES) of_warps[threadIdx.x / 32][n][threadIdx.x % LANES] = sums[n];
    }
    __syncthreads();
    UNROLL for (int n = 0; n < N; n++) {
      sums[n] = {};
      UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
        const Values more = of_warps[warp][n][threadIdx.x % LANES];
        EACH_CHANNEL sums[n][c] += more[c];
      }
      if (!(halves & WRITING) && threadIdx.x < LANES) store(part_sums, row(blockIdx.y, n), sums[n]);
    }
    return halves & WRITING;
  }
};

// Before ReLU, a value `z` becomes `(z - mean) * gain + shift`.
struct Affine {
  Values mean, inverse_deviation, gain, shift;

  __device__ static Affine from(const float* kept) {
    return {load(kept, kept_row(MEAN)), load(kept, kept_row(INVERSE_DEVIATION)), load(kept, kept_row(GAIN)), load(kept, kept_row(SHIFT))};
  }

  // The pixel that gives channel `c` its `output`, or -1 where ReLU is off. A NaN wins.
  __device__ int winner(const Values (&centred)[PIXELS], int c, float& output) const {
    int winner = -1;
    output = RECTIFIED ? 0 : -__int_as_float(0x7f800000);
    EACH_PIXEL {
      const float value = fmaf(centred[i][c], gain[c], shift[c]);
      if (value > output || value != value) winner = i, output = value;
    }
    return winner;
  }
};

// What both backward passes read of a cell.
struct Window {
  Values centred[PIXELS], incoming;
  int winner[RUN];

  __device__ Window(const Cell& cell, const Affine& affine, const float* z, const float* gradient) {
    incoming = cell.whole() ? load(gradient, cell.output) : Values{};
    cell.read(z, affine.mean, centred);
    float output;
    EACH_CHANNEL winner[c] = affine.winner(centred, c, output);
  }
  __device__ float g(int i, int c) const { return winner[c] == i ? incoming[c] : 0; }
};

// With no images `measured`, the statistics are those given.
KERNEL forward(const float* z, const float* scale, const float* shift, const float* given_mean, const float* given_variance,
               float* output, float* kept, float* part_sums, int images, int measured, int halves) {
  const Walk walk = {images, measured, halves, part_sums};
  const Values scales = load(scale, blockIdx.z);
  Affine affine = {{}, {}, {}, load(shift, blockIdx.z)};
  Values variance;
  if (measured) {
    // Measuring from a value of the data keeps a large mean from cancelling the variance.
    const Values origin = load(z, size_t(blockIdx.z) * images * HEIGHT * WIDTH);
    Values sums[2] = {};
    const auto add = [&](const Cell& cell) {
      Values pixels[PIXELS];
      cell.read(z, origin, pixels);
      EACH_PIXEL EACH_CHANNEL sums[0][c] += pixels[i][c], sums[1][c] += pixels[i][c] * pixels[i][c];
    };
    if (!walk.total(sums, measured, add)) return;
    EACH_CHANNEL {
      const float offset = sums[0][c] * walk.per_value(), spread = sums[1][c] * walk.per_value() - offset * offset;
      affine.mean[c] = origin[c] + offset, variance[c] = spread < 0 ? 0 : spread;
    }
  } else {
    affine.mean = load(given_mean, blockIdx.z), variance = load(given_variance, blockIdx.z);
  }
  EACH_CHANNEL {
    affine.inverse_deviation[c] = 1 / sqrtf(variance[c] + float(EPSILON));
    affine.gain[c] = scales[c] * affine.inverse_deviation[c];
    if (walk.per_value() < 1) variance[c] /= 1 - walk.per_value();
  }
  if (speaks_for_episode()) {
    const Values rows[] = {affine.mean, variance, affine.inverse_deviation, affine.gain, affine.shift};
    UNROLL for (int row = MEAN; row <= SHIFT; row++) store(kept, kept_row(Kept(row)), rows[row]);
  }
  walk.each_cell(images, false, [&](const Cell& cell) {
    if (!cell.whole()) return;
    Values centred[PIXELS], active;
    cell.read(z, affine.mean, centred);
    EACH_CHANNEL affine.winner(centred, c, active[c]);
    store(output, cell.output, active);
  });
}

KERNEL backward(const float* z, const float* incoming, const float* kept, float* dz, float* dscale, float* dshift,
                float* part_sums, int images, int measured, int halves) {
  const Walk walk = {images, measured, halves, part_sums};
  const Affine affine = Affine::from(kept);
  Values sums[2] = {}, &G = sums[0], &H = sums[1];
  const auto add = [&](const Cell& cell) {
    const Window w(cell, affine, z, incoming);
    EACH_PIXEL EACH_CHANNEL G[c] += w.g(i, c), H[c] += w.g(i, c) * w.centred[i][c];
  };
  if (!walk.total(sums, images, add)) return;

  Values of_centred, constant;
  EACH_CHANNEL {
    const float r = affine.inverse_deviation[c], k = affine.gain[c], m = walk.per_value();
    H[c] *= r;
    of_centred[c] = -k * H[c] * m * r, constant[c] = -k * G[c] * m;
  }
  if (speaks_for_episode()) store(dscale, blockIdx.z, H), store(dshift, blockIdx.z, G);
  walk.each_cell(images, false, [&](const Cell& cell) {
    const Window w(cell, affine, z, incoming);
    EACH_PIXEL {
      Values out;
      EACH_CHANNEL out[c] = affine.gain[c] * w.g(i, c) + (cell.measured ? of_centred[c] * w.centred[i][c] + constant[c] : 0);
      if (cell.has(i)) store(dz, cell.pixel(i), out);
    }
  });
}

KERNEL second_backward(const float* z, const float* incoming, const float* kept, const float* u, const float* a, const float* b,
                       float* dz, float* dscale, float* dincoming, float* part_sums, int images, int measured, int halves) {
  const Walk walk = {images, measured, halves, part_sums};
  const Affine affine = Affine::from(kept);
  const Values as = load(a, blockIdx.z), bs = load(b, blockIdx.z);
  Values sums[5] = {}, &G = sums[0], &H = sums[1], &W = sums[2], &U = sums[3], &V = sums[4];
  const auto add = [&](const Cell& cell) {
    const Window w(cell, affine, z, incoming);
    Values us[PIXELS];
    cell.read(u, {}, us);
    EACH_PIXEL EACH_CHANNEL {
      G[c] += w.g(i, c), H[c] += w.g(i, c) * w.centred[i][c], W[c] += w.g(i, c) * us[i][c];
      if (cell.measured) U[c] += us[i][c], V[c] += us[i][c] * w.centred[i][c];
    }
  };
  if (!walk.total(sums, images, add)) return;

  Values of_scattered, of_u, of_centred, constant, gathered_constant, dscales;
  EACH_CHANNEL {
    const float r = affine.inverse_deviation[c], k = affine.gain[c], m = walk.per_value(), h = H[c] * r, v = V[c] * r;
    const float P = W[c] - (G[c] * U[c] + h * v) * m, slope = as[c] - k * v * m, e = k * h * m;
    of_scattered[c] = r * slope, of_u[c] = -r * e, of_centred[c] = -r * r * (slope * h - e * v + k * P) * m;
    constant[c] = -r * (slope * G[c] - e * U[c]) * m, gathered_constant[c] = bs[c] - k * U[c] * m, dscales[c] = r * P;
  }
  if (speaks_for_episode()) store(dscale, blockIdx.z, dscales);
  walk.each_cell(images, false, [&](const Cell& cell) {
    const Window w(cell, affine, z, incoming);
    Values us[PIXELS];
    cell.read(u, {}, us);
    Values gathered = {};
    EACH_PIXEL {
      Values out;
      EACH_CHANNEL {
        const float dense = of_u[c] * us[i][c] + of_centred[c] * w.centred[i][c] + constant[c];
        out[c] = of_scattered[c] * w.g(i, c) + (cell.measured ? dense : 0);
        const float candidate = affine.gain[c] * us[i][c] + of_scattered[c] * w.centred[i][c] + gathered_constant[c];
        gathered[c] = w.winner[c] == i ? candidate : gathered[c];
      }
      if (cell.has(i)) store(dz, cell.pixel(i), out);
    }
    if (cell.whole()) store(dincoming, cell.output, gathered);
  });
}
