#include "pool/entry.hpp"

#include <new>

namespace hixl::pool {
namespace {

PyTypeObject* entry_type;

PyObject* new_entry(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *key, *version, *tenant;
  long long nbytes, offset;
  int pins = 0;
  if (!PyArg_ParseTuple(arguments, "SLLSU|i", &key, &nbytes, &offset, &version, &tenant, &pins)) {
    return nullptr;
  }
  void* const memory = PyObject_Malloc(sizeof(Entry));
  if (!memory) return PyErr_NoMemory();
  Entry* const entry = new (memory) Entry();
  entry->key = nb::borrow<nb::bytes>(key);
  entry->version = nb::borrow<nb::bytes>(version);
  entry->tenant = nb::borrow<nb::str>(tenant);
  entry->nbytes = nbytes;
  entry->offset = offset;
  entry->pins = pins;
  return PyObject_Init(entry, type);
}

void delete_entry(PyObject* self) {
  static_cast<Entry*>(self)->~Entry();
  PyObject_Free(self);
  Py_DECREF(entry_type);
}

template <auto kField>
PyGetSetDef read_only(const char* name) {
  const auto get = [](PyObject* self, void*) {
    return nb::cast(static_cast<Entry*>(self)->*kField).release().ptr();
  };
  return {name, get, nullptr, nullptr, nullptr};
}

}  // namespace

Entry& Entry::from(nb::handle object) {
  if (!Py_IS_TYPE(object.ptr(), entry_type)) throw nb::type_error("expected a PoolEntry");
  return *static_cast<Entry*>(object.ptr());
}

void Entry::bind(nb::module_& m) {
  static PyGetSetDef fields[] = {read_only<&Entry::key>("key"),
                                 read_only<&Entry::nbytes>("nbytes"),
                                 read_only<&Entry::offset>("offset"),
                                 read_only<&Entry::version>("version"),
                                 read_only<&Entry::tenant>("tenant"),
                                 read_only<&Entry::pins>("pins"),
                                 {}};
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_entry)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(delete_entry)},
                         {Py_tp_getset, fields},
                         {}};
  PyType_Spec spec = {"hixl._native.PoolEntry", sizeof(Entry), 0, Py_TPFLAGS_DEFAULT, slots};
  PyObject* const type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  entry_type = reinterpret_cast<PyTypeObject*>(type);
  m.attr("PoolEntry") = nb::handle(type);
}

}  // namespace hixl::pool
