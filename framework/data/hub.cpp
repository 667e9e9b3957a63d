#include "framework/data/hub.h"

#include <algorithm>
#include <cctype>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/data/download.h"
#include "framework/data/safetensors.h"
#include "framework/data/text.h"
#include "framework/data/tokenizer/tokenizer.h"

namespace backspool {
namespace {

constexpr std::string_view kHub = "https://huggingface.co";

fs::path folder_from(const char* variable, const fs::path& fallback) {
  return environment(variable).empty() ? fallback : expand_home(environment(variable));
}

fs::path home() {
  return folder_from("HF_HOME",
                     folder_from("XDG_CACHE_HOME", expand_home("~/.cache")) / "huggingface");
}

bool is_offline() {
  std::string setting = environment("HF_HUB_OFFLINE");
  std::ranges::transform(setting, setting.begin(), [](unsigned char c) { return std::tolower(c); });
  return setting == "1" || setting == "true" || setting == "yes" || setting == "on";
}

std::string endpoint() {
  std::string url = environment("HF_ENDPOINT");
  while (url.ends_with('/')) url.pop_back();
  return url.empty() ? std::string(kHub) : url;
}

Request request_for(std::string url) {
  std::string token = environment("HF_TOKEN");
  if (token.empty() && is_present(home() / "token")) token = read_file(home() / "token");
  return {std::move(url), std::string(trimmed(token)), endpoint()};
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

void check_download(const Response& response, const std::string& url) {
  if (!response.problem.empty())
    fail("cannot download {}: {}; run again to go on", url, response.problem);
}

class Repository {
 public:
  explicit Repository(std::string name)
      : name_(std::move(name)),
        root_(folder_from("HF_HUB_CACHE", home() / "hub") /
              ("models--" + replaced(name_, "/", "--"))) {
    const Response response = is_online_ ? fetch_headers(request("config.json")) : Response();
    const fs::path ref = root_ / "refs/main";
    if (is_online_ && response.problem.empty()) {
      commit_ = response.header("x-repo-commit");
      if (!is_plain(commit_))
        refuse("{} does not answer like the hub; check HF_ENDPOINT", endpoint());
      if (is_present(ref) && read_file(ref) == commit_) return;
      make_folder(ref.parent_path());
      write_file(ref, commit_);
    } else if (is_present(ref)) {
      commit_ = trimmed(read_file(ref));
      is_online_ = false;
    } else {
      refuse_access(response);
    }
  }

  fs::path snapshot() const { return root_ / "snapshots" / commit_; }

  /// Whether the model has this file, which is then in the snapshot.
  bool fetch(const std::string& file) const {
    const fs::path link = snapshot() / file, absence = root_ / ".no_exist" / commit_ / file;
    if (is_present(link) || is_present(absence) || !is_online_) return is_present(link);
    const Response response = fetch_headers(request(file));
    if (response.status == 404) {
      make_folder(absence.parent_path());
      File::create(absence);
      return false;
    }
    if (!response.problem.empty()) refuse_access(response);
    const std::string version = version_in(response);
    const fs::path blob =
        root_ / "blobs" / (is_plain(version) ? version : commit_ + "-" + replaced(file, "/", "-"));
    if (!is_present(blob)) {
      note("Downloading {} of {}", file, name_);
      check_download(download(request(file), blob, size_in(response), file), request(file).url);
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
    refuse("{} has no {}; only safetensors weights can be loaded", name_, file);
  }

 private:
  Request request(const std::string& file) const {
    return request_for(fmt::format("{}/{}/resolve/{}/{}", endpoint(), name_,
                                   commit_.empty() ? "main" : commit_, file));
  }

  [[noreturn]] void refuse_access(const Response& response) const {
    if (!is_online_)
      refuse("{} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set", name_);
    if (response.header("x-error-code") == "GatedRepo") {
      refuse("{} is gated: accept its terms at {}/{}, then set HF_TOKEN to a token of that account",
             name_, endpoint(), name_);
    }
    if (response.status / 100 == 4) {
      refuse(
          "{} is neither a folder nor a model that the hub offers ({}); check the name, or if it "
          "is private or gated, ask for access and set HF_TOKEN",
          name_, response.problem);
    }
    refuse("{} is not a folder, and the hub cannot be reached: {}", name_, response.problem);
  }

  std::string name_;
  fs::path root_;
  std::string commit_;
  bool is_online_ = !is_offline();
};

}  // namespace

bool is_hub_name(std::string_view name) {
  const size_t slash = name.find('/');
  return is_plain(name.substr(0, slash)) && is_plain(name.substr(slash + 1));
}

fs::path fetch_model(const std::string& name, ModelPart part) {
  const Repository repository(name);
  repository.need("config.json");
  if (part >= ModelPart::tokenizer) {
    repository.fetch("generation_config.json");
    for (const std::string file : Tokenizer::kFiles) {
      const bool is_older_form = file == "vocab.json" || file == "merges.txt";
      if (!is_older_form || !repository.fetch("tokenizer.json")) repository.fetch(file);
    }
    repository.fetch(repository.fetch("chat_template.jinja")
                         ? TokenizerFiles::kNamedTemplates + std::string("tool_use.jinja")
                         : TokenizerFiles::kProcessorTemplate);
  }
  if (part == ModelPart::weights) repository.fetch("adapter_config.json");
  if (part == ModelPart::weights && !repository.fetch("model.safetensors")) {
    repository.fetch("model.safetensors.index.json");
    for (const std::string& file : safetensors_files(repository.snapshot(), "model"))
      repository.need(file);
  }
  return repository.snapshot();
}

fs::path fetch_url(const std::string& url) {
  const std::string name = fs::path(url.substr(0, url.find_first_of("?#"))).filename();
  const fs::path folder = home() / "assets/backspool" / fmt::format("{:016x}", checksum(url));
  fs::path file = folder / (is_plain(name) ? name : "data" + fs::path(name).extension().string());
  if (is_present(file)) return file;
  if (is_offline()) refuse("{} is not in the cache, and HF_HUB_OFFLINE is set", url);
  const bool is_on_hub = url.starts_with(std::string(kHub) + "/");
  const Request request = request_for(is_on_hub ? endpoint() + url.substr(kHub.size()) : url);
  const Response headers = fetch_headers(request);
  const auto check_offered = [&](const Response& response) {
    if (response.status / 100 == 4)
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
  const Response response =
      download(request, file, headers.problem.empty() ? size_in(headers) : -1, name);
  check_offered(response);
  check_download(response, url);
  return file;
}

}  // namespace backspool
