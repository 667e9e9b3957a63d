// The JSON body of a request, read a field at a time.
#pragma once

#include <set>

#include "framework/chat/jinja/value.h"
#include "framework/io/json.h"
#include "runs/generating/reply_options.h"
#include "server/http.h"

namespace backspool::server {

/// Blames `field` for whatever `read` refuses, unless the refusal names another.
template <class Read>
auto blaming(std::string_view field, Read read) try {
  return read();
} catch (const HttpError&) {
  throw;
} catch (const ReplyFieldError& error) {
  throw HttpError(400, error.what(), error.field);
} catch (const InputError& error) {
  throw HttpError(400, error.what(), std::string(field));
}

HttpError unsupported_field(std::string_view field);

/// It remembers which fields have been read, so that no other can pass unnoticed.
class RequestBody {
 public:
  /// `text` must outlive it.
  explicit RequestBody(std::string_view text);

  /// What `use` makes of a field.
  template <class Use>
  std::invoke_result_t<Use, Json> read(std::string_view field, Use use) {
    known_.insert(field);
    return blaming(field, [&] { return use(json_[field]); });
  }
  const Json& json() const { return json_; }
  bool has(std::string_view field) const { return static_cast<bool>(json_[field]); }
  bool flag(std::string_view field, bool fallback = false) {
    return read(field, [&](const Json& value) { return value.boolean(fallback); });
  }
  int64_t integer(std::string_view field, int64_t least, int64_t most, int64_t fallback) {
    return read(field, [&](const Json& value) { return value.integer(least, most, fallback); });
  }
  /// With its keys in their order, which matters to templates and to schemas.
  const jinja::Value& ordered();

  void refuse_the_rest() const;

 private:
  std::string_view text_;
  Json json_;
  jinja::Value ordered_;
  std::set<std::string_view> known_;
};

}  // namespace backspool::server
