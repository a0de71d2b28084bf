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
#define TERMS (SIZE / PACKED)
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

// A page's keys as terms, each of one key's numbers. Its values likewise, each of adjacent tokens.
// Only the first `count` tokens have been written.
#if PACKED == 2
static inline const float *key_terms(const real *x, float *scratch) {
    return memcpy(scratch, x, PAGE * SIZE * sizeof(real));
}
static inline const float *value_terms(const real *x, int count, float *scratch) {
    for (int k = 0; k < count; k += 2) SIMD() for (int d = 0; d < SIZE; d++) {
        uint32_t second = x[(k + 1) * SIZE + d] & -(k + 1 < count);
        scratch[k / 2 * SIZE + d] = (word){.bits = x[k * SIZE + d] | second << 16}.number;
    }
    return scratch;
}
#else
#define key_terms load_page
#define value_terms(x, count, scratch) load_page(x, scratch)
#endif

// One head's softmax over the keys so far: its sums, and the score that they are relative to.
typedef struct {
    float out[SIZE], total, best;
} Running;

// What some tokens need, for one key head. The first three point at the step's first token.
typedef struct {
    const real *query;  // Its tokens are `stride` apart.
    real *out;
    Running *running;
    const Page *keys, *values;
    const int64_t *pages;
    // The first token's `position`, and the pages that it shares with its family.
    int stride, head, position, shared, window;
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
                sums[n][w] =
                    add_product(sums[n][w], a[n * across + i * along], ((const vector *)b[i])[w]);
    for (int n = 0; n < TALL; n++)
        for (int w = 0; w < WIDE; w++) ((vector *)out[n])[w] = sums[n][w];
}

// Tokens of a prompt, or a family's decoding tokens over the pages that they share. With the
// queries across the lanes, no sum ever crosses a vector.
static void attend_tile(const Task *t, const long *rows, int tokens) {
    Lanes query[TERMS] = {0}, out[SIZE] = {0}, best, total = {0};
    int last = t->shared ? t->shared * PAGE - 1 : t->position + tokens - 1;
    for (int q = 0; q < QUERIES; q++) best[q] = LOWEST;
    for (int q = 0; q < tokens * SHARING; q++) {
        float head[SIZE];
        const real *given = t->query + rows[q / SHARING] * t->stride + q % SHARING * SIZE;
        for (int d = 0; d < SIZE; d++) head[d] = load(given[d]);
        for (int d = 0; d < SIZE; d += PACKED) query[d / PACKED][q] = term(head + d, 1);
    }

    for (int page = first_page(t); page * PAGE <= last; page++) {
        int start = page * PAGE, count = least(PAGE, last + 1 - start);
        float scratch[2][PAGE * SIZE];
        const float *keys = key_terms(t->keys[t->pages[page]][t->head][0], scratch[0]);
        const float *values = value_terms(t->values[t->pages[page]][t->head][0], count, scratch[1]);
        Lanes scores[PAGE], higher, shrink;
        for (int k = 0; k < count; k += TALL)
            multiply(scores + k, NULL, keys + k * TERMS, TERMS, 1, query, TERMS);

        if (start + count > t->position + 1 || last - start >= t->window)
            for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++) {
                int behind = t->position + q / SHARING - start - k;
                scores[k][q] = behind < 0 || behind >= t->window ? -INFINITY : scores[k][q];
            }
        memcpy(higher, best, sizeof best);
        for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++)
            higher[q] = scores[k][q] > higher[q] ? scores[k][q] : higher[q];
        SIMD() for (int q = 0; q < QUERIES; q++) {
            total[q] *= shrink[q] = exponential((best[q] - higher[q]) * t->scale);
            best[q] = higher[q];
        }
        for (int k = 0; k < count; k++) SIMD() for (int q = 0; q < QUERIES; q++)
            total[q] += scores[k][q] = exponential((scores[k][q] - best[q]) * t->scale);

        // The weights become terms, as the values have.
        int terms = (count + PACKED - 1) / PACKED;
        if (count % PACKED) memset(scores[count], 0, sizeof(Lanes));
        for (int k = 0; k < terms; k++) SIMD() for (int q = 0; q < QUERIES; q++)
            scores[k][q] = term(&scores[k * PACKED][q], QUERIES);
        for (int d = 0; d < SIZE; d += TALL)
            multiply(out + d, shrink, values + d, 1, SIZE, scores, terms);
    }
    for (int q = 0; q < tokens * SHARING; q++) {
        long head = rows[q / SHARING] * HEADS + q % SHARING;
        if (t->shared) {
            t->running[head].best = best[q] * t->scale, t->running[head].total = total[q];
            for (int d = 0; d < SIZE; d++) t->running[head].out[d] = out[d][q];
        } else
            for (int d = 0; d < SIZE; d++) t->out[head * SIZE + d] = store(out[d][q] / total[q]);
    }
}

// A decoding token, whose few queries would leave most lanes empty. It waits on memory.
static void attend_token(const Task *t, long row) {
    Head query[SHARING], out[SHARING] = {0};
    float best[SHARING], total[SHARING] = {0};
    int last_page = t->position / PAGE;
    for (int q = 0; q < SHARING; q++) best[q] = LOWEST;
    for (int q = 0; t->shared && q < SHARING; q++) {
        const Running *so_far = t->running + row * HEADS + q;
        memcpy(out[q], so_far->out, sizeof(Head));
        best[q] = so_far->best, total[q] = so_far->total;
    }
    for (int i = 0; i < SHARING * SIZE; i++)
        ((float *)query)[i] = load(t->query[row * t->stride + i]);

    for (int page = t->shared ? t->shared : first_page(t); page <= last_page; page++) {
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
        for (int d = 0; d < SIZE; d++)
            t->out[(row * HEADS + q) * SIZE + d] = store(out[q][d / 8][d % 8] / total[q]);
}

// One for each token of the step.
typedef struct {
    int64_t slot, position, run;
    // A tile takes tokens of one run, or decoding tokens of a family that has `shared` pages in
    // common. These are how many of those come before it, and the place of the next or -1.
    int64_t before, next, shared;
    // With `leaves_deep`, the caller attends for its run.
    int64_t deep;
} Token;

// Writes the step's keys and values into the cache, and attends. The three share one stride.
void attend(const real *query, const real *key, const real *value, Page *keys, Page *values,
            real *out, Running *running, const Token *tokens, const int64_t *table, int count,
            int stride, int table_width, int window, float scale, int leaves_deep) {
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
        // A family's tokens each go on with their own pages in the second pass.
        for (int pass = 0; pass < (running ? 2 : 1); pass++) {
#pragma omp for collapse(2) schedule(dynamic)
            for (int head = 0; head < KEY_HEADS; head++)
                for (long n = 0; n < count; n++) {
                    Token token = tokens[n];
                    int is_due = pass ? token.shared : token.before % TILE_TOKENS == 0;
                    if (!is_due || (token.deep && leaves_deep)) continue;
                    Task task = {
                        .query = query + head * SHARING * SIZE, .out = out + head * SHARING * SIZE,
                        .running = running ? running + head * SHARING : NULL,
                        .keys = keys, .values = values, .pages = table + token.run * table_width,
                        .stride = stride, .head = head, .position = token.position,
                        .shared = token.shared, .window = window, .scale = scale,
                    };
                    long rows[TILE_TOKENS], size = 0;
                    for (long row = n; row >= 0 && size < TILE_TOKENS; row = tokens[row].next)
                        rows[size++] = row;
                    if (pass || (size == 1 && !token.shared)) attend_token(&task, n);
                    else attend_tile(&task, rows, size);
                }
        }
    }
}
