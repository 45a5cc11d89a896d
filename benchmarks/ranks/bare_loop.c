// The practical limit for an all-reduce called from Python: an in-place float32 sum between two
// ranks that spin on a shared mapping. It checks nothing and has no deadline.

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/ndarraytypes.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

enum {
  SLOTS = 8,
  LAG = 2,
  LINE_FLOATS = 14,
  MAX_CHUNK_FLOATS = (256 << 10) / sizeof(float),
};

// Aligned to two cache lines, because the prefetcher fetches lines in pairs.
typedef struct {
  _Alignas(128) _Atomic uint64_t turn;
  float data[LINE_FLOATS];
} Line;

typedef struct {
  Line lines[SLOTS];
  Line chunk_ready[SLOTS];
  _Alignas(4096) float chunks[SLOTS][MAX_CHUNK_FLOATS];
} Outbox;

static Outbox *mine, *theirs;
static size_t rank, chunk = MAX_CHUNK_FLOATS;
static uint64_t lines_sent, chunks_sent;

static void publish(Line* line, uint64_t turn) {
  atomic_store_explicit(&line->turn, turn, memory_order_release);
}

static void await(Line* line, uint64_t turn) {
  while (atomic_load_explicit(&line->turn, memory_order_acquire) != turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void add(float* restrict x, const float* restrict other, size_t count) {
  for (size_t i = 0; i < count; i++) x[i] += other[i];
}

// With no data, this is a barrier.
static inline void sum_in_line(float* x, size_t count) {
  uint64_t turn = ++lines_sent;
  Line *out = &mine->lines[turn % SLOTS], *in = &theirs->lines[turn % SLOTS];
  for (size_t i = 0; i < count; i++) out->data[i] = x[i];
  publish(out, turn);
  await(in, turn);
  add(x, in->data, count);
}

// No slot needs an acknowledgement. A rank that writes chunk i has seen the peer's chunk
// i - LAG - 1, which the peer wrote after reading chunk i - 2 * (LAG + 1): later than i - SLOTS.
static void sum_in_chunks(float* x, size_t count) {
  size_t chunks = (count + chunk - 1) / chunk;
  for (size_t i = 0; i < chunks + LAG; i++) {
    if (i < chunks) {
      uint64_t turn = chunks_sent + i + 1;
      size_t start = i * chunk;
      memcpy(mine->chunks[turn % SLOTS], x + start, smaller(chunk, count - start) * sizeof(float));
      publish(&mine->chunk_ready[turn % SLOTS], turn);
    }
    if (i >= LAG) {
      uint64_t turn = chunks_sent + i - LAG + 1;
      size_t start = (i - LAG) * chunk;
      await(&theirs->chunk_ready[turn % SLOTS], turn);
      add(x + start, theirs->chunks[turn % SLOTS], smaller(chunk, count - start));
    }
  }
  chunks_sent += chunks;
}

static void sum_into_both(float* restrict x, float* restrict twin, size_t count) {
  for (size_t i = 0; i < count; i++) x[i] = twin[i] = x[i] + twin[i];
}

static float* data_of(PyObject* array) { return PyArray_DATA((PyArrayObject*)array); }

static size_t count_of(PyObject* array) { return PyArray_DIM((PyArrayObject*)array, 0); }

static PyObject* attach(PyObject* module, PyObject* const* args, Py_ssize_t nargs) {
  Outbox* outboxes = (Outbox*)data_of(args[0]);
  rank = PyLong_AsSize_t(args[1]);
  mine = &outboxes[rank];
  theirs = &outboxes[1 - rank];
  Py_RETURN_NONE;
}

static PyObject* set_chunk(PyObject* module, PyObject* nbytes) {
  chunk = smaller(PyLong_AsSize_t(nbytes) / sizeof(float), MAX_CHUNK_FLOATS);
  Py_RETURN_NONE;
}

static PyObject* barrier(PyObject* module, PyObject* unused) {
  sum_in_line(NULL, 0);
  Py_RETURN_NONE;
}

static PyObject* all_reduce(PyObject* module, PyObject* x) {
  if (count_of(x) <= LINE_FLOATS) {
    sum_in_line(data_of(x), count_of(x));
  } else {
    sum_in_chunks(data_of(x), count_of(x));
  }
  Py_RETURN_NONE;
}

static PyObject* all_reduce_shared(PyObject* module, PyObject* const* args, Py_ssize_t nargs) {
  size_t count = count_of(args[0]), start = rank * (count / 2), end = rank ? count : count / 2;
  sum_in_line(NULL, 0);
  sum_into_both(data_of(args[0]) + start, data_of(args[1]) + start, end - start);
  sum_in_line(NULL, 0);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"attach", (PyCFunction)(void (*)(void))attach, METH_FASTCALL, "attach(mapping, rank)"},
    {"set_chunk", set_chunk, METH_O, "set_chunk(nbytes)"},
    {"barrier", barrier, METH_NOARGS, "barrier()"},
    {"all_reduce", all_reduce, METH_O, "all_reduce(x)"},
    {"all_reduce_shared", (PyCFunction)(void (*)(void))all_reduce_shared, METH_FASTCALL,
     "all_reduce_shared(x, the peer's x)"},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "bare_loop",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit_bare_loop(void) {
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "MAPPING_BYTES", 2 * sizeof(Outbox)) < 0) {
    Py_CLEAR(module);
  }
  return module;
}
