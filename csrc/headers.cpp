// Cuts the JSON of safetensors headers and indexes into columns, with no object for each entry.
//
// It judges nothing. Whatever is not spelled in the usual way gives None, and is then left to
// Python's parser, which also has the messages.
#include <nanobind/nanobind.h>

#include <map>
#include <string_view>
#include <tuple>
#include <unordered_map>

namespace nb = nanobind;

namespace shardload {
namespace {

using Text = std::string_view;

struct Unusual {};

class Scanner {
 public:
  Scanner(const nb::bytes& data, size_t start) : text_(data.c_str(), data.size()), at_(start) {}
  explicit Scanner(Text text) : text_(text) {}

  // After any blanks.
  size_t position() {
    while (at_ < text_.size() && Text(" \n\r\t").find(text_[at_]) != Text::npos) ++at_;
    return at_;
  }

  bool takes(char wanted) {
    const bool found = position() < text_.size() && text_[at_] == wanted;
    at_ += found;
    return found;
  }

  void expect(char wanted) {
    if (!takes(wanted)) throw Unusual();
  }

  // One without escapes.
  Text string() {
    expect('"');
    const Text content = until('"');
    bool is_plain = true;
    for (const unsigned char each : content) is_plain &= each >= ' ' && each != '\\';
    if (!is_plain) throw Unusual();
    return content;
  }

  int64_t count() {
    const size_t first = position();
    int64_t value = 0;
    for (; at_ < text_.size() && at_ < first + 18 && text_[at_] >= '0' && text_[at_] <= '9'; ++at_)
      value = 10 * value + (text_[at_] - '0');
    if (at_ == first || (text_[first] == '0' && at_ > first + 1)) throw Unusual();
    return value;
  }

  Text until(char last) {
    const size_t first = at_, end = text_.find(last, first);
    if (end == Text::npos) throw Unusual();
    at_ = end + 1;
    return text_.substr(first, end - first);
  }

  // The text of an object that has no other within it, whatever its strings hold.
  Text flat_object() {
    const size_t first = position();
    expect('{');
    for (bool in_string = false; at_ < text_.size(); ++at_) {
      if (text_[at_] == '\\')
        ++at_;
      else if (text_[at_] == '"')
        in_string = !in_string;
      else if (text_[at_] == '}' && !in_string)
        return text_.substr(first, ++at_ - first);
    }
    throw Unusual();
  }

  // `read_value` gets each key, and takes what follows it.
  void members(auto read_value) {
    expect('{');
    do {
      const Text key = string();
      expect(':');
      read_value(key);
    } while (takes(','));
    expect('}');
  }

 private:
  Text text_;
  size_t at_ = 0;
};

nb::object to_str(Text text) {
  PyObject* result = PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr);
  if (result) return nb::steal(result);
  PyErr_Clear();
  throw Unusual();
}

// What entries have in common if they differ only in where their bytes begin.
using Kind = std::tuple<int64_t, Text, Text>;

std::tuple<Kind, int64_t, int64_t> read_entry(Text entry) {
  constexpr Text kKey = "\"data_offsets\"";
  const size_t key = entry.rfind(kKey);
  if (key == Text::npos) throw Unusual();
  const Text rest = entry.substr(key + kKey.size());
  Scanner scanner(rest);
  scanner.expect(':');
  scanner.expect('[');
  const int64_t begin = scanner.count();
  scanner.expect(',');
  const int64_t end = scanner.count();
  scanner.expect(']');
  return {{end - begin, entry.substr(0, key), rest.substr(scanner.position())}, begin, end};
}

// Else the offsets that were found might not be the ones that a parser takes.
bool has_one_reading(const Kind& kind) {
  const auto& [size, before, after] = kind;
  return before.find_first_of("{\\") == Text::npos && after.find_first_of("{\\") == Text::npos &&
         before.find("data_offsets") == Text::npos;
}

nb::object scan_header(const nb::bytes& data, int64_t data_start) try {
  Scanner scanner(data, 0);
  nb::list names, kinds, begins, ends, samples;
  nb::object metadata = nb::none();
  std::map<Kind, size_t> known;
  scanner.members([&](Text name) {
    if (name == "__metadata__") {
      if (!metadata.is_none()) throw Unusual();
      metadata = to_str(scanner.flat_object());
      return;
    }
    scanner.expect('{');
    const Text entry = scanner.until('}');
    const auto [kind, begin, end] = read_entry(entry);
    const auto [place, is_new] = known.try_emplace(kind, known.size());
    if (is_new && !has_one_reading(kind)) throw Unusual();
    if (is_new) samples.append(to_str({entry.data() - 1, entry.size() + 2}));
    names.append(to_str(name));
    kinds.append(place->second);
    begins.append(data_start + begin);
    ends.append(data_start + end);
  });
  if (scanner.position() < data.size()) return nb::none();
  return nb::make_tuple(names, kinds, begins, ends, samples, metadata);
} catch (const Unusual&) {
  return nb::none();
}

nb::object scan_index(const nb::bytes& data, size_t start) try {
  Scanner scanner(data, start);
  nb::dict result;
  std::unordered_map<Text, nb::list> by_file;
  scanner.members([&](Text name) {
    const auto [place, is_new] = by_file.try_emplace(scanner.string());
    if (is_new) result[to_str(place->first)] = place->second;
    place->second.append(to_str(name));
  });
  return nb::make_tuple(result, scanner.position());
} catch (const Unusual&) {
  return nb::none();
}

}  // namespace

void bind_headers(nb::module_& module) {
  module.def("scan_header", scan_header);
  module.def("scan_index", scan_index);
}

}  // namespace shardload
