#include "python/conversions.h"

#include "framework/core/observer.h"
#include "runs/settings/hints.h"

namespace backspool::python {
namespace {

void set_error(const char* type, const std::string& message) {
  const nb::object error = nb::module_::import_("backspool._errors").attr(type);
  const nb::object in_keywords = nb::module_::import_("backspool._settings").attr("in_keywords");
  PyErr_SetObject(error.ptr(), in_keywords(message).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    set_error("InputError", error.what());
  } catch (const OutOfMemory& error) {
    set_error("OutOfMemory", error.what());
  } catch (const Diverged& error) {
    set_error("Diverged", error.what());
  } catch (const Stopped&) {  // By a Ctrl-C whose first KeyboardInterrupt a callback has caught.
    PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const Error& error) {
    set_error("Error", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    const std::optional<std::string> refusal = refusal_for(error);
    set_error(refusal ? "InputError" : "Error", refusal.value_or(error.what()));
  }
}

}  // namespace

Settings settings_from(const Keywords& keywords) {
  Settings settings;
  for (const auto& [key, values] : keywords) settings.emplace_back(key, values);
  return settings;
}

void translate_errors() { nb::register_exception_translator(translate); }

}  // namespace backspool::python
