// What a layer does between its matrix products, each in one pass over a row.

#include "vectors.h"

// Fewer rows are done sooner than a second thread could join in.
#define EACH_ROW _Pragma("omp parallel for if (rows > 4)") for (long row = 0; row < rows; row++)

// hidden += change, and out is its RMS norm.
void add_and_norm(real *hidden, const real *change, const real *weight, real *out, int rows,
                  int size, float epsilon) {
    EACH_ROW {
        real *x = hidden + row * size;
        float squares = 0;
        SIMD(reduction(+ : squares)) for (int i = 0; i < size; i++) {
            x[i] = store(load(x[i]) + load(change[row * size + i]));
            squares += load(x[i]) * load(x[i]);
        }
        float scale = 1 / sqrtf(squares / size + epsilon);
        SIMD() for (int i = 0; i < size; i++)
            out[row * size + i] = store(load(x[i]) * scale * load(weight[i]));
    }
}

// Rotates the first `rotated` of a row's heads in place, by the row's position.
void rotate(real *states, const real *cos, const real *sin, int rows, int heads, int rotated,
            int size) {
    EACH_ROW for (int head = 0; head < rotated; head++) {
        real *low = states + (row * heads + head) * size, *high = low + size / 2;
        SIMD() for (int i = 0; i < size / 2; i++) {
            float x = load(low[i]), y = load(high[i]);
            float c = load(cos[row * size + i]), s = load(sin[row * size + i]);
            low[i] = store(x * c - y * s);
            high[i] = store(y * c + x * s);
        }
    }
}

// out = silu(the first half of a row) * its second half.
void gate(const real *both, real *out, int rows, int size) {
    EACH_ROW SIMD() for (int i = 0; i < size; i++) {
        float x = load(both[row * 2 * size + i]), small = exponential(-fabsf(x));
        float sigmoid = (x > 0 ? 1 : small) / (1 + small);
        out[row * size + i] = store(x * sigmoid * load(both[row * 2 * size + size + i]));
    }
}
