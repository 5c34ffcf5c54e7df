// The fused step on a GPU. The tables are those of table.py, and the rule is that of kernels.py.
// Each CUDA block takes one block of BLOCK values of one tensor.

constexpr long long BLOCK = 4096;
constexpr int THREADS = 256;
constexpr float PLAIN = 0, ADAPTIVE = 2;

struct Tensor { long long size; const float* weights; const float* gradient; float* result; };
struct State { float* mom1; float* mom2; float* average; };
struct Setting { float rule, rate, share, penalty, decay, scale; };

// Find the tensor that this block belongs to.
__device__ int find(const long long* firsts, int count) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (firsts[middle] <= blockIdx.x) low = middle; else high = middle;
    }
    return low;
}

// The sums are in float64, in a fixed order without atomics, so that a run repeats bit for bit.
extern "C" __global__ void squares(
    const Tensor* table, const long long* firsts, int count, const float* penalties, double* sums
) {
    __shared__ double partial[THREADS];
    const int index = find(firsts, count);
    const Tensor tensor = table[index];
    const long long start = (blockIdx.x - firsts[index]) * BLOCK;
    const long long end = min(start + BLOCK, tensor.size);
    const float penalty = penalties ? penalties[index] : 0;
    double total = 0;
    #pragma unroll 4
    for (long long i = start + threadIdx.x; i < end; i += THREADS) {
        float grad = tensor.gradient[i];
        if (penalty != 0) grad += penalty * tensor.weights[i];
        total += static_cast<double>(grad) * grad;
    }
    partial[threadIdx.x] = total;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

// With `square`, which is that of one tensor's norm, the kernel itself clips that tensor, and leaves
// it as it is if its gradient is not finite. Otherwise the host has seen to both.
extern "C" __global__ void update(
    const Tensor* table, const long long* firsts, int count,
    const State* states, const Setting* settings,
    float beta1, float beta2, float eps, const double* square, double clip
) {
    const int index = find(firsts, count);
    const Tensor tensor = table[index];
    const State state = states[index];
    Setting setting = settings[index];
    const bool skips = square && !isfinite(*square);
    if (square && clip > 0 && sqrt(*square) > clip) setting.scale = clip / sqrt(*square);
    const long long start = (blockIdx.x - firsts[index]) * BLOCK;
    const long long end = min(start + BLOCK, tensor.size);
    for (long long i = start + threadIdx.x; i < end; i += THREADS) {
        const float weight = tensor.weights[i];
        if (skips) {
            if (state.average) state.average[i] -= setting.share * (state.average[i] - weight);
            continue;
        }
        float direction = setting.scale * (tensor.gradient[i] + setting.penalty * weight);
        if (setting.rule != PLAIN) {
            const float first = beta1 * state.mom1[i] + (1 - beta1) * direction;
            const float second = beta2 * state.mom2[i] + (1 - beta2) * direction * direction;
            state.mom1[i] = first;
            state.mom2[i] = second;
            direction = setting.rule == ADAPTIVE ? first / (sqrtf(second) + eps) : first;
        }
        const float moved = weight - setting.rate * direction;
        const float result = moved - setting.decay * moved;
        tensor.result[i] = result;
        if (state.average) state.average[i] -= setting.share * (state.average[i] - result);
    }
}
