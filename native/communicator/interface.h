// The core's C interface, for adapters that are compiled apart from it. It is private: an adapter
// checks `version`, and is built again when that has changed.
//
// coterie._native.INTERFACE is a capsule named "coterie.interface" with a coterie_interface, and
// coterie._native.communicator_of(group) one named "coterie.communicator". No function here needs
// the GIL, but the first call that needs a plan takes it for a moment. Any thread may call them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define COTERIE_INTERFACE_VERSION 1

typedef struct coterie_communicator coterie_communicator;
typedef struct coterie_request coterie_request;
typedef struct coterie_dtype coterie_dtype;

typedef enum {
  COTERIE_OK,
  COTERIE_PENDING,    // the request is under way
  COTERIE_CANCELLED,  // it was cancelled, or its caller broke off
  COTERIE_BAD_TYPE,   // as Python's TypeError
  COTERIE_BAD_VALUE,  // as its ValueError
  COTERIE_PEER_LOST,  // and these as Coterie's errors
  COTERIE_MISMATCH,
  COTERIE_DEADLINE,
  COTERIE_CLOSED,
  COTERIE_OTHER_ERROR,
} coterie_status;

typedef struct {
  void* data;
  const coterie_dtype* dtype;  // null if there is no array
  int ndim;
  const int64_t* shape;
  const int64_t* strides;  // in bytes; null for C's order
} coterie_array;

// The arguments of the Group's method of the same name. The caller keeps the arrays' elements alive
// until the request is done, and all else only until it has been made.
typedef struct {
  int kind;  // from `kind_named`
  int op;    // from `op_named`
  int peer;  // the root, or a message's other end; -1 is anyone
  int64_t tag, by;
  int axis, concat_axis;
  int any_tag, exclusive, periodic, synchronous, loose;
  double timeout;  // in seconds; a negative one is the group's

  // `out` is needed wherever the result's shape is known: in reductions, and at a broadcast's root.
  coterie_array in, out;
  const int64_t* counts;  // null, or one for each rank
  // For the calls on lists. An exchange has a target for each of `ins`.
  const coterie_array *ins, *outs;
  const int *targets, *sources;
  size_t in_count, out_count, source_count;
} coterie_call;

// One array that has arrived for a call with no `out`, in C's order. It lives as long as the
// request.
typedef struct {
  void* data;
  size_t size;
  int source;  // of a message
  int64_t tag;
} coterie_arrival;

// A wait asks this every 50 ms, and breaks off unless it returns 0. It may be null.
typedef int (*coterie_interrupted)(void* context);

typedef struct {
  uint32_t version;

  // -1 for an unknown name.
  int (*kind_named)(const char* name);
  int (*op_named)(const char* name);
  const coterie_dtype* (*dtype_named)(const char* name, size_t itemsize);

  // A copy outlives the capsule. It doesn't keep the group open.
  coterie_communicator* (*copy)(coterie_communicator*);
  void (*free_copy)(coterie_communicator*);
  int (*rank)(coterie_communicator*);
  int (*size)(coterie_communicator*);

  // Both give a request whatever happens, but null if there is no memory for one. After `run` it is
  // done. A collective that is refused, or broken off, has taken its place in the group's order.
  coterie_request* (*run)(coterie_communicator*, const coterie_call*, coterie_interrupted,
                          void* context);
  coterie_request* (*start)(coterie_communicator*, const coterie_call*);
  // If it is broken off, the request goes on.
  coterie_status (*wait)(coterie_request*, coterie_interrupted, void* context);
  coterie_status (*test)(coterie_request*);
  // Ends a receive or probe that has matched nothing, and returns whether it did.
  int (*cancel)(coterie_request*);
  // For one that has succeeded. Returns 0 if there is no arrival of that number. Rows that are
  // joined along axis 0 have one for each rank, and lie end to end.
  int (*arrival)(coterie_request*, size_t number, coterie_arrival*);
  // For one that has failed: what went wrong, and the ranks that are to blame.
  const char* (*error)(coterie_request*);
  // A request that is under way is broken off first.
  void (*free_request)(coterie_request*);
} coterie_interface;
