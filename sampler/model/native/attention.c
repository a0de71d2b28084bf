// Causal attention that reads the cache's pages in place, with a running softmax over them.
// Compiled for HEADS query heads, KEY_HEADS key heads of SIZE numbers, and PAGE tokens a page.

#include "vectors.h"

// The query heads of one key head.
#define SHARING (HEADS / KEY_HEADS)
// A tile has a query in each lane of WIDE vectors. TALL x WIDE sums then fill the registers.
#define WIDE 3
#define TALL (LANES == 16 ? 8 : 4)
#define QUERIES (WIDE * LANES)
#define TILE_TOKENS (QUERIES / SHARING)
#define EIGHTS (SIZE / 8)
// Finite, so that a query that has seen no key yet subtracts no infinity from another.
#define LOWEST -1e30f

_Static_assert(SIZE % 8 == 0 && PAGE % TALL == 0 && TILE_TOKENS > 0, "unsupported heads");

// Within a page, each head's tokens lie together.
typedef real Page[KEY_HEADS][PAGE][SIZE];
typedef float Lanes[QUERIES] __attribute__((aligned(sizeof(vector))));
typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef eight Head[EIGHTS];

// One head's part of a page, in float32.
#if BFLOAT16
static inline const float *load_page(const real *x, float *scratch) {
    SIMD() for (int i = 0; i < PAGE * SIZE; i++) scratch[i] = load(x[i]);
    return scratch;
}
#else
static inline const float *load_page(const real *x, float *scratch) { return x; }
#endif

// What some tokens of one run need, for one key head.
typedef struct {
    const real *query;  // The first token's first head. Tokens are `stride` apart.
    real *out;
    const Page *keys, *values;
    const int64_t *pages;
    int stride, head, position, window;
    float scale;
} Task;

static inline int least(int a, int b) { return a < b ? a : b; }

static inline int first_page(const Task *t) {
    return t->position < t->window ? 0 : (t->position - t->window + 1) / PAGE;
}

// For TALL values of n: out[n] = out[n] * keep + the sum of a[n * across + i * along] * b[i].
// Without `keep`, out is not read.
static inline void multiply(Lanes *out, const float *keep, const float *a, int across, int along,
                            const Lanes *b, int count) {
    vector sums[TALL][WIDE];
    for (int n = 0; n < TALL; n++)
        for (int w = 0; w < WIDE; w++) {
            sums[n][w] = (vector){0};
            if (keep) sums[n][w] = ((vector *)out[n])[w] * ((const vector *)keep)[w];
        }
    for (int i = 0; i < count; i++)
        for (int n = 0; n < TALL; n++)
            for (int w = 0; w < WIDE; w++)
                sums[n][w] += a[n * across + i * along] * ((const vector *)b[i])[w];
    for (int n = 0; n < TALL; n++)
        for (int w = 0; w < WIDE; w++) ((vector *)out[n])[w] = sums[n][w];
}

// Tokens of a prompt. With the queries across the lanes, no sum ever crosses a vector.
static void attend_tile(const Task *t, int tokens) {
    Lanes query[SIZE] = {0}, out[SIZE] = {0}, best, total = {0};
    int last = t->position + tokens - 1;
    for (int q = 0; q < QUERIES; q++) best[q] = LOWEST;
    for (int q = 0; q < tokens * SHARING; q++)
        for (int d = 0; d < SIZE; d++)
            query[d][q] =
                load(t->query[q / SHARING * t->stride + q % SHARING * SIZE + d]) * t->scale;

    for (int page = first_page(t); page * PAGE <= last; page++) {
        float scratch[2][PAGE * SIZE];
        const float *keys = load_page(t->keys[t->pages[page]][t->head][0], scratch[0]);
        const float *values = load_page(t->values[t->pages[page]][t->head][0], scratch[1]);
        int start = page * PAGE, count = least(PAGE, last + 1 - start);
        Lanes scores[PAGE], higher, shrink;
        for (int k = 0; k < count; k += TALL)
            multiply(scores + k, NULL, keys + k * SIZE, SIZE, 1, query, SIZE);

        if (start + count > t->position + 1 || last - start >= t->window)
            for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++) {
                int behind = t->position + q / SHARING - start - k;
                scores[k][q] = behind < 0 || behind >= t->window ? -INFINITY : scores[k][q];
            }
        memcpy(higher, best, sizeof best);
        for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++)
            higher[q] = scores[k][q] > higher[q] ? scores[k][q] : higher[q];
        SIMD() for (int q = 0; q < QUERIES; q++) {
            total[q] *= shrink[q] = exponential(best[q] - higher[q]);
            best[q] = higher[q];
        }
        for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++)
            total[q] += scores[k][q] = exponential(scores[k][q] - best[q]);

        for (int d = 0; d < SIZE; d += TALL)
            multiply(out + d, shrink, values + d, 1, SIZE, scores, count);
    }
    for (int q = 0; q < tokens * SHARING; q++)
        for (int d = 0; d < SIZE; d++)
            t->out[(q / SHARING * HEADS + q % SHARING) * SIZE + d] = store(out[d][q] / total[q]);
}

// A decoding token, whose few queries would leave most lanes empty. It waits on memory.
static void attend_token(const Task *t) {
    Head query[SHARING], out[SHARING] = {0};
    float best[SHARING], total[SHARING] = {0};
    int last_page = t->position / PAGE;
    for (int q = 0; q < SHARING; q++) best[q] = LOWEST;
    for (int i = 0; i < SHARING * SIZE; i++) ((float *)query)[i] = load(t->query[i]);

    for (int page = first_page(t); page <= last_page; page++) {
        float scratch[2][PAGE * SIZE];
        const Head *keys = (const Head *)load_page(t->keys[t->pages[page]][t->head][0], scratch[0]);
        const Head *values =
            (const Head *)load_page(t->values[t->pages[page]][t->head][0], scratch[1]);
        int64_t next = t->pages[least(page + 1, last_page)];
        int behind = t->position - page * PAGE, count = least(PAGE, behind + 1);
        // Each product of a query and a key is first summed down to eight numbers.
        eight parts[SHARING][PAGE];
        for (int k = 0; k < PAGE; k++) {
            // The processor can't guess where the next page lies.
            for (int d = 0; d < SIZE; d += 64 / sizeof(real)) {
                __builtin_prefetch(&t->keys[next][t->head][k][d]);
                __builtin_prefetch(&t->values[next][t->head][k][d]);
            }
            for (int q = 0; q < SHARING; q++) {
                eight sum = {0};
                for (int d = 0; d < EIGHTS; d++) sum += query[q][d] * keys[k][d];
                parts[q][k] = sum;
            }
        }
        for (int q = 0; q < SHARING; q++) {
            float scores[PAGE], higher = best[q];
            const float *part = (const float *)parts[q];
            SIMD() for (int k = 0; k < PAGE; k++) {
                float sum = 0;
                for (int i = 0; i < 8; i++) sum += part[8 * k + i];
                scores[k] = k < count && behind - k < t->window ? sum * t->scale : -INFINITY;
            }
            for (int k = 0; k < PAGE; k++) higher = scores[k] > higher ? scores[k] : higher;
            SIMD() for (int k = 0; k < PAGE; k++) scores[k] = exponential(scores[k] - higher);
            float shrink = exponential(best[q] - higher);
            best[q] = higher;
            total[q] *= shrink;
            eight sums[EIGHTS];
            for (int d = 0; d < EIGHTS; d++) sums[d] = out[q][d] * shrink;
            for (int k = 0; k < count; k++) {
                total[q] += scores[k];
                for (int d = 0; d < EIGHTS; d++) sums[d] += scores[k] * values[k][d];
            }
            for (int d = 0; d < EIGHTS; d++) out[q][d] = sums[d];
        }
    }
    for (int q = 0; q < SHARING; q++)
        for (int d = 0; d < SIZE; d++) t->out[q * SIZE + d] = store(out[q][d / 8][d % 8] / total[q]);
}

// One for each token of the step.
typedef struct {
    int64_t slot, position, run;
    // The tokens of its run that this step has before it, and from it on.
    int64_t before, left;
    // With `leaves_deep`, the caller attends for its run.
    int64_t deep;
} Token;

// Writes the step's keys and values into the cache, and attends. The three share one stride.
void attend(const real *query, const real *key, const real *value, Page *keys, Page *values,
            real *out, const Token *tokens, const int64_t *table, int count, int stride,
            int table_width, int window, float scale, int leaves_deep) {
#pragma omp parallel
    {
#pragma omp for collapse(2)
        for (long n = 0; n < count; n++)
            for (int head = 0; head < KEY_HEADS; head++) {
                long page = tokens[n].slot / PAGE, place = tokens[n].slot % PAGE;
                long from = n * stride + head * SIZE;
                memcpy(keys[page][head][place], key + from, SIZE * sizeof(real));
                memcpy(values[page][head][place], value + from, SIZE * sizeof(real));
            }
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int head = 0; head < KEY_HEADS; head++)
            for (long n = 0; n < count; n++) {
                Token token = tokens[n];
                if (token.before % TILE_TOKENS || (token.deep && leaves_deep)) continue;
                Task task = {
                    .query = query + n * stride + head * SHARING * SIZE,
                    .out = out + (n * HEADS + head * SHARING) * SIZE,
                    .keys = keys, .values = values, .pages = table + token.run * table_width,
                    .stride = stride, .head = head, .position = token.position,
                    .window = window, .scale = scale,
                };
                if (token.left == 1) attend_token(&task);
                else attend_tile(&task, least(token.left, TILE_TOKENS));
            }
    }
}
