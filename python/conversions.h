// How text, settings and errors cross between Python and C++.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <utility>
#include <vector>

#include "runs/settings.h"

namespace nb = nanobind;

/// nanobind's own refuses what is not Unicode. This one passes it in, for the library to use as a
/// path or to refuse in words, and replaces it on the way out, as in a token cut mid-character.
template <>
struct nb::detail::type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    for (const char* errors : {"surrogateescape", "surrogatepass"}) {
      if (PyObject* encoded = PyUnicode_AsEncodedString(source.ptr(), "utf-8", errors)) {
        const auto owned = steal<bytes>(encoded);
        value.assign(owned.c_str(), owned.size());
        return true;
      }
      PyErr_Clear();
    }
    return false;
  }

  static handle from_cpp(const std::string& text, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  }
};

namespace backspool::python {

/// In the order of a call's keywords.
using Keywords = std::vector<std::pair<std::string, std::vector<std::string>>>;

Settings settings_from(const Keywords& keywords);

/// From now on, the library's errors become those of backspool._errors.
void translate_errors();

}  // namespace backspool::python
