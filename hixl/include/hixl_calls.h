/* The C interface to a communicator, for extension modules that are compiled apart from hixl.
 *
 * The capsule `hixl._native.CALLS` holds a `HixlCalls`. A call that succeeds within 50 ms neither
 * takes the GIL nor runs Python code. Any other call gets a `hixl.Work`, which has its error.
 * Increase the version with every change of this file.
 */
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define HIXL_CALLS_CAPSULE "hixl._native.CALLS"
#define HIXL_CALLS_VERSION 1

typedef struct HixlCore HixlCore; /* a communicator */
typedef struct HixlType HixlType; /* a dtype, and how to reduce it */
typedef struct HixlCall HixlCall; /* the handle of a call that may still be running */

typedef enum HixlOperation {
  HIXL_BARRIER,
  HIXL_ALL_REDUCE,
  HIXL_REDUCE,
  HIXL_BROADCAST,
  HIXL_ALL_GATHER,
  HIXL_GATHER,
  HIXL_SCATTER,
  HIXL_REDUCE_SCATTER,
  HIXL_ALL_TO_ALL,
  HIXL_ALL_GATHER_V,     /* needs the output's counts */
  HIXL_REDUCE_SCATTER_V, /* needs the input's counts */
  HIXL_ALL_TO_ALL_V,     /* needs both */
  HIXL_SEND,
  HIXL_RECV,
} HixlOperation;

/* Contiguous elements. */
typedef struct HixlArray {
  bool is_used; /* false where this rank has no such array, as for `gather` outside the root */
  void* data;
  size_t count;
  const size_t* counts; /* for each rank; only read during `issue` */
} HixlArray;

/* What keeps a call's arrays valid. The functions run on any thread, and must not call hixl. */
typedef struct HixlOwner {
  void* context;
  void (*fill_input)(void* context);  /* after all earlier collectives have ended */
  void (*take_output)(void* context); /* on success, before the next collective begins */
  void (*release)(void* context);     /* always, and last */
} HixlOwner;

/* The caller has checked that the arrays' sizes fit each other, and that `peer` is a rank. */
typedef struct HixlRequest {
  HixlOperation operation;
  const HixlType* type; /* null for a barrier */
  HixlArray input, output;
  HixlOwner owner;
  int peer; /* the root, or the other side of a message; -1 receives from any rank */
  int64_t tag;
  bool will_wait; /* the caller waits for this collective at once */
} HixlRequest;

typedef enum HixlState { HIXL_RUNNING, HIXL_SUCCEEDED, HIXL_ASK_WORK } HixlState;

typedef struct HixlCalls {
  int version;

  /* These need the GIL. On failure they return null, and set a Python error. */

  /* The result is valid as long as `core`, a `hixl._native.Core`, which must outlive its calls. */
  HixlCore* (*core_of)(PyObject* core);
  /* `dtype` is NumPy's, and `op` is None for data that is only moved. The result is never freed. */
  const HixlType* (*type_of)(HixlCore* core, PyObject* dtype, PyObject* op);
  /* Makes the handle of a collective that Python has started. */
  HixlCall* (*call_of)(HixlCore* core, PyObject* work);
  /* Returns a new reference to the call's `hixl.Work`. */
  PyObject* (*work_of)(HixlCall* call);

  /* These may be called with or without the GIL. Those that return an object return null on
   * success, and otherwise a new reference to an exception. */

  /* Starts a call. Sets `call` to its handle, or to null if it has already succeeded. */
  PyObject* (*issue)(HixlCore* core, const HixlRequest* request, HixlCall** call);
  /* Moves the call's bytes until it ends, but for at most `seconds` or 50 ms. */
  HixlState (*wait)(HixlCall* call, double seconds);
  /* Calls `callback` once: after the collectives that were issued so far, and before later ones. A
   * collective that the callback issues runs at once. `call` may be null, for one that has ended.
   */
  PyObject* (*call_in_order)(HixlCore* core, HixlCall* call, void (*callback)(void*),
                             void* context);
  /* The sender of a receive that has succeeded. */
  int (*sender_of)(HixlCall* call);
  /* Frees the handle. The call goes on. */
  void (*release)(HixlCall* call);
} HixlCalls;
