#include "framework/io/hub.h"

#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <fstream>
#include <optional>
#include <random>
#include <thread>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/download.h"
#include "framework/io/json.h"
#include "framework/io/model_files.h"
#include "framework/io/safetensors.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kHub = "https://huggingface.co";

/// The first of these variables that has a value, or else the last.
const char* first_set(const char* variable, const char* older) {
  return environment(variable).empty() ? older : variable;
}

/// As Python's `expandvars`: $NAME and ${NAME} become their values, if they are set.
std::string with_variables_expanded(std::string text) {
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const bool has_braces = text[at + 1] == '{';
    const size_t first = at + (has_braces ? 2 : 1);
    size_t end = first;
    while (std::isalnum(static_cast<unsigned char>(text[end])) != 0 || text[end] == '_') ++end;
    const char* value = std::getenv(text.substr(first, end - first).c_str());
    if (value == nullptr || (has_braces && text[end] != '}')) {
      at = end;
      continue;
    }
    text.replace(at, end + (has_braces ? 1 : 0) - at, value);
    at += std::strlen(value);
  }
  return text;
}

fs::path path_from(const char* variable, const fs::path& fallback) {
  if (environment(variable).empty()) return fallback;
  return with_variables_expanded(expand_home(environment(variable)));
}

fs::path home() {
  return path_from("HF_HOME", path_from("XDG_CACHE_HOME", expand_home("~/.cache")) / "huggingface");
}

bool is_switched_on(const char* variable) {
  const std::string setting = lowered(environment(variable));
  return setting == "1" || setting == "true" || setting == "yes" || setting == "on";
}

const char* offline_switch() { return first_set("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"); }

std::string endpoint() {
  std::string url = environment("HF_ENDPOINT");
  while (url.ends_with('/')) url.pop_back();
  return url.empty() ? std::string(kHub) : url;
}

struct HubToken {
  std::string text, source;
};

HubToken find_token() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  const char* variable = first_set("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
  if (const std::string text(trimmed(environment(variable))); !text.empty())
    return {text, variable};
  const fs::path file = path_from("HF_TOKEN_PATH", home() / "token");
  return {is_present(file) ? std::string(trimmed(read_file(file))) : "", file};
}

Request request_for(std::string url, const char* timeout_variable) {
  const std::string seconds(trimmed(environment(timeout_variable)));
  if (seconds.find_first_not_of("0123456789") != std::string::npos)
    refuse("{} is {}; give whole seconds", timeout_variable, excerpt(seconds));
  constexpr long kDay = 86400;  // libcurl takes no more than some weeks.
  return {std::move(url), find_token().text, endpoint(),
          std::min(std::strtol(seconds.c_str(), nullptr, 10), kDay)};
}

Response ask_about(std::string url) {
  return fetch_headers(request_for(std::move(url), "HF_HUB_ETAG_TIMEOUT"));
}

Request request_to_download(std::string url) {
  return request_for(std::move(url), "HF_HUB_DOWNLOAD_TIMEOUT");
}

/// Whether a name from a server or a user is safe as one part of a path.
bool is_plain(std::string_view name) {
  return !name.empty() && name[0] != '.' && std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

int64_t size_in(const Response& response) {
  std::string size = response.header("x-linked-size");
  if (size.empty()) size = response.header("content-length");
  return size.empty() ? -1 : std::strtoll(size.c_str(), nullptr, 10);
}

std::string version_in(const Response& response) {
  std::string tag = response.header("x-linked-etag");
  if (tag.empty()) tag = response.header("etag");
  return replaced(replaced(tag, "W/", ""), "\"", "");
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

void check_download(const Response& response, const std::string& url) {
  if (!response.problem.empty())
    fail("cannot download {}: {}; run again to go on", url, response.problem);
}

/// Waits for the lock that huggingface_hub takes, whose holder may remove the file.
File take_blob_lock(const fs::path& path) {
  make_folder(path.parent_path());
  for (bool has_waited = false;; has_waited = true) {
    File lock = File::edit(path);
    struct stat status {};
    if (lock.try_lock() && fstat(lock.descriptor(), &status) == 0 && status.st_nlink > 0)
      return lock;
    if (!has_waited) note("Waiting for another process, which is downloading the same file");
    check_stop();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

/// For the path of a URL.
std::string percent_encoded(std::string_view path) {
  std::string encoded;
  for (const char c : path) {
    const bool is_kept = c == '/' || c == '.' || is_plain({&c, 1});
    encoded += is_kept ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
  }
  return encoded;
}

/// One commit of a model or a dataset.
class Repository {
 public:
  explicit Repository(const std::string& name, bool is_dataset = false)
      : kind_(is_dataset ? "dataset" : "model"),
        name_(name.substr(0, name.find('@'))),
        revision_(name == name_ ? "main" : name.substr(name_.size() + 1)),
        root_(path_from(first_set("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home() / "hub") /
              (kind_ + "s--" + replaced(name_, "/", "--"))) {
    Response response;
    if (is_online_) response = is_dataset ? fetch_listing() : ask_about(url("config.json"));
    if (!is_dataset && is_missing(response)) response = ask_about(url("adapter_config.json"));
    if (is_online_ && response.problem.empty()) {
      commit_ = response.header("x-repo-commit");
      if (!is_plain(commit_))
        refuse("{} does not answer like the hub; check HF_ENDPOINT", endpoint());
      return;
    }
    commit_ = cached_commit();
    if (commit_.empty() || !is_present(snapshot())) refuse_access(response);
    is_online_ = false;
  }

  fs::path snapshot() const { return root_ / "snapshots" / commit_; }

  /// Of a dataset. One that another client cached has those that are in its snapshot.
  std::vector<fs::path> files() const {
    std::vector<fs::path> all;
    if (!is_present(listing(commit_))) {
      for (const auto& file : fs::recursive_directory_iterator(snapshot())) {
        if (file.is_regular_file()) all.push_back(file.path().lexically_relative(snapshot()));
      }
    }
    for (const Json& file : Json::read_if_present(listing(commit_))["siblings"].items()) {
      const fs::path& path = all.emplace_back(file["rfilename"].string());
      if (path.is_absolute() || std::ranges::count(path, "..") > 0)
        refuse("{} lists {}, which is outside the dataset", name_, excerpt(path.string()));
    }
    std::ranges::sort(all);
    return all;
  }

  /// Whether the model has this file, which is not downloaded.
  bool has(const std::string& file) const { return is_present(snapshot() / file) || look_up(file); }

  /// Whether the model has this file, which is then in the snapshot.
  bool fetch(const std::string& file) const {
    const fs::path link = snapshot() / file;
    if (is_present(link)) return true;
    const std::optional<Response> about = look_up(file);
    if (!about) return false;
    const std::string version = version_in(*about);
    const std::string key = is_plain(version) ? version : commit_ + "-" + replaced(file, "/", "-");
    const fs::path blob = root_ / "blobs" / key;
    const File lock =
        take_blob_lock(root_.parent_path() / ".locks" / root_.filename() / (key + ".lock"));
    if (!is_present(blob) && !is_present(link)) {
      note("Downloading {} of {}", file, name_);
      // A large file's version is its SHA-256. A small one has git's, and starts afresh instead.
      if (is_hexadecimal(version, 40)) fs::remove(blob.string() + ".incomplete");
      check_download(download(request_to_download(url(file)), blob, size_in(*about), file,
                              is_hexadecimal(version, 64) ? version : ""),
                     url(file));
    }
    make_folder(link.parent_path());
    std::error_code error;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
    if (error && !is_present(link)) fs::rename(blob, link);  // The file system has no links.
    return true;
  }

  void need(const std::string& file) const {
    if (fetch(file)) return;
    if (!is_online_) refuse("{} of {} is not in the cache, and the hub is offline", file, name_);
    refuse("{} has no {}{}", name_, file,
           kind_ == "model" ? "; only safetensors weights can be loaded" : "");
  }

  void need_weights(const std::string& stem) const {
    if (fetch(stem + ".safetensors")) return;
    fetch(stem + ".safetensors.index.json");
    for (const std::string& file : safetensors_files(snapshot(), stem)) need(file);
  }

  /// Makes this commit the one that its revision means offline. A part of a model does not take the
  /// place of more.
  void settle(ModelPart part) const {
    const std::string earlier = cached_commit();
    if (earlier == commit_ || is_hexadecimal(revision_, 40)) return;
    if (part != ModelPart::weights && !earlier.empty()) {
      std::error_code none;
      for (const auto& file : fs::directory_iterator(root_ / "snapshots" / earlier, none)) {
        if (!is_present(snapshot() / file.path().filename())) return;
      }
    }
    make_folder(ref().parent_path());
    write_file(ref(), commit_);
  }

 private:
  static bool is_missing(const Response& response) {
    const std::string code = response.header("x-error-code");
    return response.status == 404 && (code.empty() || code == "EntryNotFound");
  }

  fs::path ref() const { return root_ / "refs" / revision_; }

  fs::path listing(const std::string& commit) const { return root_ / "listings" / commit; }

  /// A dataset has no file whose name is known, so the hub is asked for their list. The response
  /// names the commit, as that for a file does.
  Response fetch_listing() const {
    const fs::path file = root_.parent_path() / ".locks" / root_.filename() /
                          fmt::format("listing-{}", std::random_device()());
    const std::string address = fmt::format("{}/api/datasets/{}/revision/{}", endpoint(), name_,
                                            replaced(revision_, "/", "%2F"));
    Response response = download(request_to_download(address), file, -1, "the list of files");
    fs::remove(file.string() + ".incomplete");
    if (!response.problem.empty()) return response;
    const std::string text = read_json_text(file);
    fs::remove(file);
    const std::string commit = Json::parse(text, address)["sha"].string("");
    response.headers["x-repo-commit"] = commit;
    if (is_plain(commit) && !is_present(listing(commit))) {
      make_folder(listing(commit).parent_path());
      write_file(listing(commit), text);
    }
    return response;
  }

  /// With what goes before it in the hub's URLs.
  std::string page() const {
    return fmt::format("{}/{}{}", endpoint(), kind_ == "model" ? "" : "datasets/", name_);
  }

  /// Empty if there is none.
  std::string cached_commit() const {
    if (is_hexadecimal(revision_, 40)) return revision_;
    return fs::is_regular_file(status_of(ref())) ? std::string(trimmed(read_file(ref()))) : "";
  }

  std::string url(const std::string& file) const {
    return fmt::format("{}/resolve/{}/{}", page(),
                       commit_.empty() ? replaced(revision_, "/", "%2F") : commit_,
                       percent_encoded(file));
  }

  /// The hub's headers for a file, if it has one.
  std::optional<Response> look_up(const std::string& file) const {
    const fs::path absence = root_ / ".no_exist" / commit_ / file;
    if (!is_online_ || is_present(absence)) return {};
    Response response = ask_about(url(file));
    if (response.problem.empty()) return response;
    if (!is_missing(response)) refuse_access(response);
    // A bare 404 may be a proxy's, and is not remembered. Nor is anything in a read-only cache.
    if (!response.header("x-error-code").empty()) {
      std::error_code ignored;
      fs::create_directories(absence.parent_path(), ignored);
      const std::ofstream mark(absence);
    }
    return {};
  }

  [[noreturn]] void refuse_access(const Response& response) const {
    if (!is_online_) {
      refuse("{}{} is neither a folder nor in the cache, and {} is set", name_,
             revision_ == "main" ? "" : "@" + revision_, offline_switch());
    }
    const std::string code = response.header("x-error-code");
    if (code == "GatedRepo") {
      refuse("{} is gated: accept its terms at {}, then set HF_TOKEN to a token of that account",
             name_, page());
    }
    if (code == "RevisionNotFound")
      refuse("{} has no revision {}; name a branch, a tag or a commit", name_, revision_);
    if (code == "EntryNotFound") refuse("{} has no config.json, so it is not a model", name_);
    const bool blames_token =
        code.empty() || response.header("x-error-message").starts_with("Invalid credentials");
    if (const HubToken token = find_token();
        response.status == 401 && blames_token && !token.text.empty()) {
      refuse("the hub rejects the token in {}; replace it, or remove it for a public model",
             token.source);
    }
    if (response.status == 429)
      fail("the hub is limiting requests ({}); try later, or set HF_TOKEN", response.problem);
    if (response.status / 100 == 4) {
      refuse(
          "{} is neither a folder nor a {} that the hub offers ({}); check the name, or if it "
          "is private or gated, ask for access and set HF_TOKEN",
          name_, kind_, response.problem);
    }
    refuse("{} is not a folder, and the hub cannot be reached: {}", name_, response.problem);
  }

  std::string kind_, name_, revision_;
  fs::path root_;
  std::string commit_;
  bool is_online_ = !is_switched_on(offline_switch());
};

void fetch_text_files(const Repository& repository) {
  repository.fetch("generation_config.json");
  for (const std::string file : kTokenizerFiles) {
    const bool is_older_form = file == "vocab.json" || file == "merges.txt";
    if (!is_older_form || !repository.fetch("tokenizer.json")) repository.fetch(file);
  }
  repository.fetch(repository.fetch("chat_template.jinja")
                       ? kNamedTemplates + std::string("tool_use.jinja")
                       : kProcessorTemplate);
}

}  // namespace

bool is_hub_name(std::string_view name) {
  const std::string_view model = name.substr(0, name.find('@'));
  const size_t slash = model.find('/');
  if (!is_plain(model.substr(0, slash)) || !is_plain(model.substr(slash + 1))) return false;
  if (model == name) return true;
  const fs::path revision = name.substr(model.size() + 1);  // Such as refs/pr/1.
  return !revision.empty() && std::ranges::all_of(revision, [](const fs::path& word) {
    return is_plain(word.string());
  });
}

fs::path fetch_model(const std::string& name, ModelPart part) {
  const Repository repository(name);
  const bool has_adapter = repository.fetch("adapter_config.json");
  const bool is_whole = !has_adapter || repository.has("model.safetensors") ||
                        repository.has("model.safetensors.index.json");
  // Without its weights, a model that has an adapter on them would pass for the adapter alone.
  if (has_adapter && is_whole) part = ModelPart::weights;
  if (is_whole) repository.need("config.json");
  if (!is_whole) repository.fetch("trainer.json");  // It has the context that training reached.
  if (part >= ModelPart::tokenizer) fetch_text_files(repository);
  if (part == ModelPart::weights && is_whole &&
      Json::read(repository.snapshot() / "config.json")["text_config"]) {
    for (const char* file : kProcessorFiles) repository.fetch(file);
  }
  if (part == ModelPart::weights && has_adapter) repository.need_weights("adapter_model");
  if (part == ModelPart::weights && is_whole) repository.need_weights("model");
  repository.settle(part);
  return repository.snapshot();
}

fs::path fetch_dataset(const std::string& name,
                       const std::function<std::vector<fs::path>(std::vector<fs::path>)>& choose) {
  const Repository repository(name, true);
  for (const fs::path& file : choose(repository.files())) repository.need(file);
  repository.settle(ModelPart::weights);
  return repository.snapshot();
}

std::string pinned_name(const std::string& name, const fs::path& folder) {
  return name.substr(0, name.find('@')) + "@" + folder.filename().string();
}

fs::path fetch_url(const std::string& url) {
  const std::string name = fs::path(url.substr(0, url.find_first_of("?#"))).filename();
  const fs::path folder =
      path_from(first_set("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"), home() / "assets") /
      "backspool" / fmt::format("{:016x}", checksum(url));
  fs::path file = folder / (is_plain(name) ? name : "data" + fs::path(name).extension().string());
  if (is_present(file)) return file;
  if (is_switched_on(offline_switch()))
    refuse("{} is not in the cache, and {} is set", url, offline_switch());
  const bool is_on_hub = url.starts_with(std::string(kHub) + "/");
  const std::string source = is_on_hub ? endpoint() + url.substr(kHub.size()) : url;
  const Response headers = ask_about(source);
  const auto check_offered = [&](const Response& response) {
    if (response.status / 100 == 4 && response.status != 429)
      refuse("cannot download {}: {}; check the URL", url, response.problem);
  };
  if (headers.status == 0) refuse("cannot download {}: {}", url, headers.problem);
  if (headers.status == 404) check_offered(headers);
  // A part of another version of the file must not be continued.
  make_folder(folder);
  const fs::path stamp = folder / ".version";
  const std::string version = version_in(headers) + headers.header("last-modified");
  if (!is_present(stamp) || read_file(stamp) != version) fs::remove(file.string() + ".incomplete");
  write_file(stamp, version);
  note("Downloading {}", url);
  const bool has_sha256 =
      !headers.header("x-repo-commit").empty() && is_hexadecimal(version_in(headers), 64);
  const Response response =
      download(request_to_download(source), file, headers.problem.empty() ? size_in(headers) : -1,
               name, has_sha256 ? version_in(headers) : "");
  check_offered(response);
  check_download(response, url);
  return file;
}

}  // namespace backspool
