// A report that is written once and comes out as Markdown and as HTML. All text is escaped.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/io/files.h"
#include "runs/report/plot.h"

namespace backspool {

/// The first row is the heading.
using Table = std::vector<std::vector<std::string>>;

/// RFC 4180. Text that a spreadsheet would take for a formula gets an apostrophe before it.
std::string to_csv(const Table& table);

class Document {
 public:
  struct Column {
    std::string title;
    std::vector<std::string> texts;
  };

  explicit Document(const std::string& title);

  void heading(const std::string& text);
  void paragraph(const std::string& text);
  void list(const std::vector<std::string>& items);
  /// Row `emphasized` is bold; 0 is none.
  void table(const Table& rows, size_t emphasized = 0);
  /// By the names of their files.
  void plots(const std::vector<std::pair<std::string, Plot>>& named);
  /// Verbatim texts, side by side. All but the first of each are folded away.
  void columns(const std::vector<Column>& all);

  /// report.md with its plots, and report.html, which needs no other file.
  void write(const fs::path& folder) const;

 private:
  std::string title_, markdown_, html_;
  std::map<std::string, std::string> images_;
};

}  // namespace backspool
