// The core's C interface, for adapters that are compiled apart from it. It is private: an adapter
// checks `version`, and is built again when that has changed.
//
// coterie._native.INTERFACE is a capsule named "coterie.interface" with a coterie_interface, and
// coterie._native.communicator_of(group) one named "coterie.communicator". No function here needs
// the GIL, but the first call that needs a plan takes it for a moment. Any thread may call them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define COTERIE_INTERFACE_VERSION 2

typedef struct coterie_communicator coterie_communicator;
typedef struct coterie_request coterie_request;
typedef struct coterie_dtype coterie_dtype;
typedef struct coterie_hold coterie_hold;

#define COTERIE_SIGNATURE_SIZE 32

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
  // Null, or words that all ranks must give alike to a collective, and that errors show after it.
  // They must last for ever.
  const char* remark;

  // `out` is needed wherever the result's shape is known: in reductions, and at a broadcast's root.
  coterie_array in, out;
  // Null, or for each rank the rows that go to it, and those that must come from it.
  const int64_t *counts, *out_counts;
  // For the calls on lists. An exchange has a target for each of `ins`. Wherever `in` is cut or
  // `out` is joined, its blocks may be given here instead, as vectors.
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

// A wait asks this every 50 ms, with its seconds so far, and breaks off unless it returns 0. It may
// be null.
typedef int (*coterie_interrupted)(void* context, coterie_request*, double waited);

// As in os/holds.hpp.
typedef void (*coterie_deleter)(void* context);
typedef void (*coterie_swap_deleter)(void* owner, void* context, coterie_deleter expected,
                                     coterie_deleter desired);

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
  // Whether it belongs to the process that forked this one.
  int (*is_inherited)(coterie_communicator*);
  // Uses up the place of a collective that the adapter can't make. The other ranks get the words.
  void (*refuse)(coterie_communicator*, const char* words);

  // Both give a request whatever happens, but null if there is no memory for one. After `run` it is
  // done. A collective that is refused, or broken off, has taken its place in the group's order.
  coterie_request* (*run)(coterie_communicator*, const coterie_call*, coterie_interrupted,
                          void* context);
  coterie_request* (*start)(coterie_communicator*, const coterie_call*);
  // If it is broken off, or `seconds` pass and are not negative, the request goes on.
  coterie_status (*wait)(coterie_request*, double seconds, coterie_interrupted, void* context);
  coterie_status (*test)(coterie_request*);
  // For a caller that will test and not wait: has the core's own thread see to it now.
  void (*hurry)(coterie_request*);
  // Gives a send or receive that is under way this many seconds from now.
  void (*limit)(coterie_request*, double seconds);
  // For a caller that won't get the outcome, and may make the call again. A collective fails its
  // group. A message's call is undone, unless it is a send that has left. Returns whether it was.
  int (*withdraw)(coterie_request*);
  // Ends a receive or probe that has matched nothing, and returns whether it did.
  int (*cancel)(coterie_request*);
  // For one that has succeeded. Returns 0 if there is no arrival of that number. Rows that are
  // joined along axis 0 have one for each rank, and lie end to end.
  int (*arrival)(coterie_request*, size_t number, coterie_arrival*);
  // For one that has failed: what went wrong, and the ranks that are to blame.
  const char* (*error)(coterie_request*);
  // A request that is under way is broken off first.
  void (*free_request)(coterie_request*);

  // Whether data crosses a network in the clear, so that what is to be unpickled must be signed.
  int (*needs_signatures)(coterie_communicator*);
  // The signature lies after the `size` bytes of data. Both return whether they succeeded.
  int (*sign)(coterie_communicator*, void* data, size_t size);
  int (*verify)(coterie_communicator*, const void* data, size_t size);

  // Puts off an owner's freeing of its memory until the hold is released. Null if that failed.
  coterie_hold* (*hold)(void* owner, void* context, coterie_deleter, coterie_swap_deleter);
  void (*release)(coterie_hold*);
  // Memory as that of `Group.empty`, or null.
  void* (*allocate_shared)(size_t size);
  coterie_deleter free_shared;
} coterie_interface;
