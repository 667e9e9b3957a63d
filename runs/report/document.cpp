#include "runs/report/document.h"

#include <fmt/format.h>

#include <algorithm>

#include "framework/io/text.h"
#include "runs/report/escape.h"

namespace backspool {
namespace {

constexpr std::string_view kStyle = R"(
body { font: 16px/1.55 system-ui, sans-serif; color: #222; background: #fff; max-width: 1120px; margin: 2.5em auto; padding: 0 1.5em }
h1 { font-size: 1.8em; margin-bottom: .4em } h2 { font-size: 1.25em; margin-top: 1.8em; border-bottom: 1px solid #ddd }
h3 { font-size: .95em; margin: .4em 0; overflow-wrap: anywhere } p, ul { max-width: 52em; overflow-wrap: anywhere }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92em }
th, td { padding: .35em .8em; text-align: right; border-bottom: 1px solid #e6e6e6 } th { border-bottom: 2px solid #888 }
th:first-child, td:first-child { text-align: left } tr.best { font-weight: 600; background: #eef6fb }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 1em; align-items: start }
.plots > svg { width: 100%; max-width: 640px; height: auto; break-inside: avoid }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(250px, 1fr)); gap: 1em }
pre { font: 12.5px/1.45 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f4; padding: .8em; border-radius: 4px; margin: .4em 0 }
summary { cursor: pointer; color: #555; font-size: .85em }
)";

std::string in_markdown(std::string_view raw) {
  const std::string text = legible(raw);
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto is_letter = [&](size_t at) {
      return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
    };
    const char c = text[i];
    if (c == '&' || c == '<' || c == '>') {
      result += escaped({&c, 1});
      continue;
    }
    if (std::string_view("\\`*[]|#~$!").find(c) != std::string_view::npos ||
        (c == '_' && !(is_letter(i - 1) && is_letter(i + 1))))
      result += '\\';
    result += static_cast<unsigned char>(c) < 0x20 ? ' ' : c;
  }
  return result;
}

std::string fenced(const std::string& text) {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  return fmt::format("{0}text\n{1}\n{0}\n\n", fence, legible(text));
}

std::string in_csv(std::string_view raw) {
  std::string text = legible(raw);
  char* end = nullptr;
  std::strtod(text.c_str(), &end);
  if (*end != '\0' && std::string_view("=+-@\t").find(text[0]) != std::string_view::npos)
    text.insert(text.begin(), '\'');
  return text.find_first_of(",\"\n") == std::string::npos
             ? text
             : fmt::format("\"{}\"", replaced(text, "\"", "\"\""));
}

}  // namespace

std::string to_csv(const Table& table) {
  std::string text;
  for (const auto& row : table) {
    for (const std::string& cell : row) text += in_csv(cell) + (&cell == &row.back() ? "\n" : ",");
  }
  return text;
}

Document::Document(const std::string& title)
    : title_(title),
      markdown_(fmt::format("# {}\n\n", in_markdown(title))),
      html_(fmt::format("<h1>{}</h1>\n", escaped(title))) {}

void Document::heading(const std::string& text) {
  markdown_ += fmt::format("## {}\n\n", in_markdown(text));
  html_ += fmt::format("<h2>{}</h2>\n", escaped(text));
}

void Document::paragraph(const std::string& text) {
  markdown_ += in_markdown(text) + "\n\n";
  html_ += fmt::format("<p>{}</p>\n", escaped(text));
}

void Document::list(const std::vector<std::string>& items) {
  html_ += "<ul>\n";
  for (const std::string& item : items) {
    markdown_ += fmt::format("- {}\n", in_markdown(item));
    html_ += fmt::format("<li>{}</li>\n", escaped(item));
  }
  markdown_ += "\n";
  html_ += "</ul>\n";
}

void Document::table(const Table& rows, size_t emphasized) {
  html_ += "<div class=\"table\"><table>\n";
  for (size_t r = 0; r < rows.size(); ++r) {
    const bool is_bold = r > 0 && r == emphasized;
    html_ += is_bold ? "<tr class=\"best\">" : "<tr>";
    for (const std::string& cell : rows[r]) {
      markdown_ +=
          fmt::format("| {0}{1}{0} ", is_bold && !cell.empty() ? "**" : "", in_markdown(cell));
      html_ += fmt::format("<{0}>{1}</{0}>", r == 0 ? "th" : "td", escaped(cell));
    }
    markdown_ += "|\n";
    html_ += "</tr>\n";
    for (size_t c = 0; r == 0 && c <= rows[0].size(); ++c)
      markdown_ += c == 0 ? "|---" : c < rows[0].size() ? "|--:" : "|\n";
  }
  markdown_ += "\n";
  html_ += "</table></div>\n";
}

void Document::plots(const std::vector<std::pair<std::string, Plot>>& named) {
  html_ += "<div class=\"plots\">\n";
  for (const auto& [name, plot] : named) {
    markdown_ += fmt::format("![{}]({})\n\n", in_markdown(plot.title), name);
    html_ += images_[name] = plot.svg();
  }
  html_ += "</div>\n";
}

void Document::columns(const std::vector<Column>& all) {
  html_ += "<div class=\"columns\">\n";
  for (const auto& [title, texts] : all) {
    markdown_ += fmt::format("### {}\n\n", in_markdown(title));
    html_ += fmt::format("<div><h3>{}</h3>\n", escaped(title));
    for (size_t i = 0; i < texts.size(); ++i) {
      markdown_ += fenced(texts[i]);
      if (i == 1) html_ += fmt::format("<details><summary>{} more</summary>\n", texts.size() - 1);
      html_ += fmt::format("<pre>{}</pre>\n", escaped(trimmed(texts[i])));
    }
    html_ += texts.size() > 1 ? "</details></div>\n" : "</div>\n";
  }
  html_ += "</div>\n";
}

void Document::write(const fs::path& folder) const {
  for (const auto& [name, svg] : images_) write_file(folder / name, svg);
  write_file(folder / "report.md", markdown_);
  write_file(
      folder / "report.html",
      fmt::format("<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
                  "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                  "<title>{}</title>\n<style>{}</style>\n</head>\n<body>\n{}</body>\n</html>\n",
                  escaped(title_), kStyle, html_));
}

}  // namespace backspool
