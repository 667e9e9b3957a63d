#include "tests/fuzz/readers.h"

#include <cstdlib>
#include <fstream>

#include "framework/backends/devices.h"
#include "framework/chat/jinja/template.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/error.h"
#include "framework/data/examples.h"
#include "framework/data/records.h"
#include "framework/data/token_file.h"
#include "models/decoder.h"
#include "models/hugging_face.h"
#include "runs/settings/config_file.h"
#include "runs/training/plan.h"
#include "server/reply.h"
#include "server/request_reader.h"
#include "server/response_writer.h"
#include "tests/support/files.h"
#include "tests/support/templates.h"

namespace backspool {
namespace {

constexpr const char* kCheckpoint = "tests/fixtures/version_1/run/last";
/// A few bytes may rightly expand to far more, which takes too long under the sanitizers.
constexpr int64_t kEnoughText = 1 << 16;

/// Writes a file of a scratch copy of the checkpoint, which is in a folder `last`.
fs::path put(std::string_view reader, const char* name, std::string_view bytes) {
  static const TempFolder kScratch;
  const fs::path folder = kScratch.path() / reader / "last";
  if (fs::create_directories(folder)) fs::copy(kCheckpoint, folder);
  std::ofstream(folder / name, std::ios::binary) << bytes;
  return folder / name;
}

std::pair<std::string_view, std::string_view> two_files(std::string_view bytes,
                                                        std::string_view usual_second) {
  const size_t end = bytes.find('\0');
  return {bytes.substr(0, end),
          end == std::string_view::npos ? usual_second : bytes.substr(end + 1)};
}

void read_safetensors(std::string_view bytes) {
  if (bytes.starts_with("{\"")) {
    const SafetensorsReader shards(
        put("index", "sharded.safetensors.index.json", bytes).parent_path(), "sharded");
    return;
  }
  static const DecoderSpec kSpec =
      spec_from_config(Json::read(fs::path(kCheckpoint) / "config.json"));
  const fs::path folder = put("weights", "model.safetensors", bytes).parent_path();
  load_for_inference(*make_decoder(kSpec), folder, open_device("cpu"), DType::float32);
}

void read_tokenizer(std::string_view bytes) {
  const auto [description, settings] = two_files(bytes, "{}");
  put("tokenizer", "tokenizer_config.json", settings);
  const auto tokenizer = Tokenizer::load(put("tokenizer", "tokenizer.json", description));
  for (const std::string_view text :
       {"a ab", " the <s> b\n\n12345 it's<|x|>  ", "é\u0301ﬁ日 \xff\xc3"}) {
    const std::vector<int32_t> ids = tokenizer->encode(text, true);
    for (const int32_t id : ids)
      require(id >= 0 && id < tokenizer->size(), "id {} has no token", id);
    tokenizer->decode(ids);
    tokenizer->can_cut(text, text.size() / 2);
  }
}

void read_tokens(std::string_view bytes) {
  constexpr int32_t kVocab = 70'000;
  TokenStream stream;
  const auto file =
      std::make_shared<const TokenFile>(DataFile::named(put("tokens", "train.bin", bytes)), kVocab);
  stream.append_file(file);
  stream.append_file(file);
  stream.fingerprint();
  std::vector<int32_t> ids(stream.size() / 2);
  const TokenStream middle = stream.slice(stream.size() / 4, std::ssize(ids));
  middle.read(0, ids);
  require(middle.digest() == TokenDigest::of(ids).value, "the digest is not that of the ids");
  for (const int32_t id : ids) require(id >= 0 && id < kVocab, "id {} was let through", id);
}

/// Every field of every record, and then the documents' tokens.
void read_data(const char* name, std::string_view bytes) {
  static const auto kTokenizer = Tokenizer::of_bytes();
  const DataFile file = DataFile::named(put("data", name, bytes));
  int64_t total = 0;
  const auto check = [&](const Json& record) {
    const std::string text = record.dump();  // It throws on a string that is not UTF-8.
    require(record.place().starts_with(file.path.string()), "{} has no place", text);
    return (total += std::ssize(text)) < kEnoughText;
  };
  if (file.holds_records()) for_each_record(file, check);
  if (total < kEnoughText &&
      std::ssize(ByteReader(file.path, true).read(kEnoughText)) < kEnoughText)
    load_corpus({&file, 1}, kTokenizer.get(), {.prefers_text = true}, kTokenizer->size());
}

/// Conversations in JSON Lines, and then the model's template, if it has one.
void read_chats(std::string_view bytes) {
  const auto [records, source] = two_files(bytes, "");
  TokenizerFiles files;
  files.texts["tokenizer.json"] = read_file("tests/fuzz/seeds/tokenizer/metaspace.json");
  if (!source.empty()) files.texts["chat_template.jinja"] = source;
  const auto tokenizer = Tokenizer::from(files);
  const DataFile file = DataFile::named(put("chat", "chats.jsonl", records));
  for (const auto& example :
       read_examples({&file, 1}, tokenizer, {}, tokenizer->size(), {.tm_mday = 1})) {
    require(example->counts.size() == example->ids.size(), "a token is not marked");
    require(example->size() == 0 || !example->counts[0], "a first token counts");
  }
}

/// A model's config.json, or a run's YAML. What we would write of it must read back the same.
void read_any_config(std::string_view bytes) {
  if (bytes.find("model_type") != std::string_view::npos) {
    const auto rewritten = [](const Json& json) {
      return config_json(spec_from_config(json), DType::float32);
    };
    const std::string first = rewritten(Json::read(put("config", "config.json", bytes)));
    require(rewritten(Json::parse(first, "ours")) == first, "this changes when read again: {}",
            first);
    return;
  }
  const fs::path file = put("config", "run.yaml", bytes);
  TrainConfig config = TrainConfig::from(layered(file, read_config_file(file).settings, {}));
  const Settings written = config.settings(), again = parse_config(to_yaml(written), file).settings;
  require(written.size() == again.size(), "keys are lost when read again");
  config.shape.vocab_size = config.vocab_size.value_or(1);
  config.shape.block_size = config.block_size.value_or(1);
  spec_from_shape(config.shape);
}

/// With fewer steps than usual, since the sanitizers make each slow.
void read_template(std::string_view bytes) {
  static const jinja::Value kVariables = jinja::Value::from_json(R"({
      "messages": [{"role": "system", "content": " é\n"}, {"role": "user", "content": "a b"},
                   {"role": "assistant", "content": null, "tool_calls": [{"name": "f", "n": 1.5}]}],
      "tools": [{"name": "f", "parameters": {"required": ["n"]}}], "bos_token": "<s>"})");
  const jinja::Rendering result =
      jinja::Template(bytes, "template")
          .render(kVariables.entries(), {.tm_mday = 1}, {.steps = 200'000, .bytes = 4 << 20});
  for (const Range reply : result.generations)
    require(reply.first >= 0 && reply.end <= std::ssize(result.text), "a reply is past the text");
}

void read_state(std::string_view bytes) {
  const auto [state, manifest] = two_files(bytes, R"({"format_version": 1})");
  put("state", "backspool.json", manifest);
  const fs::path out_dir = put("state", "trainer.json", state).parent_path().parent_path();
  DataLoader loader;
  plan_model({{"out_dir", {out_dir}}, {"resume", {"true"}}}, loader, ModelPart::weights);
}

/// A connection's bytes. They must give the same requests however they are cut into pieces.
void read_http(std::string_view bytes) {
  const auto requests_in = [&](size_t piece) {
    server::RequestReader reader;
    std::string found;
    for (size_t at = 0; at < bytes.size(); at += piece) {
      reader.add(bytes.substr(at, piece));
      while (const auto request = reader.next([](const server::HttpRequest&) {}))
        found += fmt::format("{} {} {}\n", request->method, request->path, request->body);
    }
    return found;
  };
  const std::string whole = requests_in(bytes.size());
  require(requests_in(7) == whole, "in pieces, these are other requests: {}", whole);
}

const ModelSource& source_with_tools() {
  static const ModelSource kSource = source_with_template("tests/fixtures/templates/json.jinja");
  return kSource;
}

void read_response_request(std::string_view bytes) {
  static const server::ApiReader kReader(source_with_tools(), "model", {}, 1024, 64);
  const server::ApiRequest asked = kReader.response(bytes);
  server::ResponseWriter writer(asked, "model");
  TextUpdate update{{}, R"(<think>a</think>b<call>{"name": "f"}</call>)"};
  update.finish = Finish::stop;
  writer.add(update);
  require(writer.is_finished() && JsonValue::accept(writer.whole()), "the response is not whole");
}

/// A model's reply, under each form of call. It must read the same however it is cut into pieces.
/// One in which no form finds a call counts as refused.
void read_reply(std::string_view bytes) {
  static const std::vector<GenerationRequest> kRequests = [] {
    SampleOptions options;
    options.seed = 0;
    options.reply.tools = R"([{"type": "function", "function": {"name": "find", "parameters": {
        "properties": {"zip": {"type": "string"}}}}}])";
    std::vector<GenerationRequest> requests;
    for (const fs::path& file : fs::directory_iterator("tests/fixtures/templates"))
      requests.push_back(RequestMaker(source_with_template(file), "").from_prompt(options, "a"));
    return requests;
  }();
  const std::string text = repaired(bytes);
  bool has_call = false;
  for (const GenerationRequest& request : kRequests) try {
      const ReplyParts whole = parse_in_pieces(request, text, text.size());
      for (const size_t piece : {1, 7}) {
        require(described(parse_in_pieces(request, text, piece)) == described(whole),
                "in pieces, this is another reply: {}", text);
      }
      for (const ParsedCall& call : whole.calls)
        require(JsonValue::parse(call.arguments).is_object(), "these are no arguments");
      has_call = has_call || !whole.calls.empty();
    } catch (const InputError& error) {
      fail("a reply is never refused: {}", error.what());
    }
  if (!has_call) refuse("it has no call");
}

/// A template, for the form of its calls. One that shows none counts as refused.
void read_form(std::string_view bytes) {
  const ModelSource source = source_with_template(put("form", "form.jinja", repaired(bytes)));
  const RequestMaker maker(source, "");
  if (!ReplyForm(maker.chat_template(), *source.tokenizer).calls) refuse("it shows no call");
}

/// A schema or a regex. The grammar of one that is taken must compile.
void read_format(std::string ReplyOptions::*format, std::string_view bytes) {
  if (format == &ReplyOptions::json_schema && !bytes.starts_with('{'))
    refuse("it would name a file");
  SampleOptions options;
  options.seed = 0;
  options.reply.*format = bytes;
  options.reply.is_compiled_later = true;
  GenerationRequest request = RequestMaker(source_with_tools(), "").from_text(options, "a");
  try {
    compile_constraint(request, source_with_tools());
  } catch (const InputError& error) {
    const bool lacks_plugin =
        std::string_view(error.what()).find("this build has no") != std::string::npos;
    require(lacks_plugin, "{}, of {}", error.what(), bytes);
  }
}

/// A body, for each route that takes it. One that is taken must have an answer in JSON.
void read_request(std::string_view bytes) {
  static const server::ApiReader kReader = [] {
    ModelSource source(DecoderSpec{.vocab_size = 256});
    source.tokenizer = Tokenizer::of_bytes();
    SampleOptions options;
    options.chat_template = "tests/fuzz/seeds/template/chat.jinja";
    return server::ApiReader(source, "model", options, 1024, 64);
  }();
  if (bytes.find("\"tokens\"") != std::string_view::npos) return void(kReader.detokenize(bytes));
  if (bytes.find("add_special") != std::string_view::npos) return void(kReader.tokenize(bytes));
  if (bytes.find("\"input\"") != std::string_view::npos) return read_response_request(bytes);
  const bool is_chat = bytes.find("messages") != std::string_view::npos;
  const server::ApiRequest asked = is_chat ? kReader.chat(bytes) : kReader.completion(bytes);
  server::Reply reply(asked, kReader.tokenizer(), kReader.model_name());
  for (const GenerationRequest& request : asked.requests) {
    require(std::ssize(request.prompt) + request.max_new_tokens <= 1024, "it passes the context");
    TextUpdate update{{&request - asked.requests.data()}, "a", {0}};
    update.tokens = {{'a', -1}};
    update.finish = Finish::length;
    for (size_t i = 1; request.scores_prompt && i < request.prompt.size(); ++i)
      update.prompt_scores.push_back({request.prompt[i], -2});
    for (; update.sample < request.samples; ++update.sample) reply.add(update);
  }
  require(reply.is_finished(), "the reply waits for more");
  require(asked.streams ? reply.take_events().ends_with("[DONE]\n\n")
                        : JsonValue::accept(reply.whole()),
          "the reply is not whole");
}

}  // namespace

bool is_accepted(std::string_view reader, std::string_view bytes) {
  static const std::map<std::string_view, void (*)(std::string_view)> kByName = {
      {"safetensors", read_safetensors},
      {"tokenizer", read_tokenizer},
      {"tokens", read_tokens},
      {"config", read_any_config},
      {"state", read_state},
      {"chat", read_chats},
      {"template", read_template},
      {"http", read_http},
      {"request", read_request},
      {"form", read_form},
      {"reply", read_reply},
      {"schema", [](std::string_view bytes) { read_format(&ReplyOptions::json_schema, bytes); }},
      {"regex", [](std::string_view bytes) { read_format(&ReplyOptions::regex, bytes); }},
      {"text", [](std::string_view bytes) { read_data("unnamed", bytes); }},
      {"compressed", [](std::string_view bytes) { read_data("data.txt", bytes); }},
      {"jsonl", [](std::string_view bytes) { read_data("data.jsonl", bytes); }},
      {"json", [](std::string_view bytes) { read_data("data.json", bytes); }},
      {"csv", [](std::string_view bytes) { read_data("data.csv", bytes); }},
      {"tsv", [](std::string_view bytes) { read_data("data.tsv", bytes); }},
      {"parquet", [](std::string_view bytes) { read_data("data.parquet", bytes); }}};
  setenv("HF_HUB_OFFLINE", "1", 0);  // A mutated name must never be looked up.
  try {
    kByName.at(reader)(bytes);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace backspool

/// libFuzzer's entry point. $READER picks the reader.
extern "C" int LLVMFuzzerTestOneInput(const char* data,
                                      size_t size) {  // NOLINT(readability-identifier-naming)
  backspool::is_accepted(backspool::environment("READER"), {data, size});
  return 0;
}
