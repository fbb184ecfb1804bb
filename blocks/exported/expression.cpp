#include "blockgraph/blocks/exported/expression.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {

/// Reads an expression by precedence climbing.
class Expression::Parser {
 public:
  Parser(std::string_view text, Lookup lookup, std::vector<Term>& terms)
      : text_(text), rest_(text), lookup_(lookup), terms_(terms) {}

  void read_all() {
    read_choice();
    if (!take("") || !rest_.empty()) refuse();
  }

 private:
  struct Infix {
    std::string_view sign, function;
    int precedence;
  };
  static constexpr int kMaxDepth = 400, kNotPrecedence = 3, kComparison = 4, kSignPrecedence = 10;
  /// A sign comes before the shorter ones that it begins with.
  static constexpr auto kInfixes = std::to_array<Infix>({{"or ", "or", 1},
                                                         {"and ", "and", 2},
                                                         {"<<", "lshift", 7},
                                                         {">>", "rshift", 7},
                                                         {"==", "eq", kComparison},
                                                         {"!=", "ne", kComparison},
                                                         {"<=", "le", kComparison},
                                                         {">=", "ge", kComparison},
                                                         {"<", "lt", kComparison},
                                                         {">", "gt", kComparison},
                                                         {"|", "or_", 5},
                                                         {"&", "and_", 6},
                                                         {"+", "add", 8},
                                                         {"-", "sub", 8},
                                                         {"**", "pow", 11},
                                                         {"*", "mul", 9},
                                                         {"//", "floordiv", 9},
                                                         {"/", "truediv", 9},
                                                         {"%", "mod", 9}});

  [[noreturn]] void refuse() const {
    fail("the condition on sizes '{:.300}' is more than arithmetic on the inputs' sizes.", text_);
  }

  bool take(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse();
  }

  std::string_view take_prefix(size_t length) {
    const std::string_view prefix = rest_.substr(0, length);
    rest_.remove_prefix(prefix.size());
    return prefix;
  }

  std::string_view take_word() {
    const auto is_letter = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; };
    return take_prefix(std::ranges::find_if_not(rest_, is_letter) - rest_.begin());
  }

  std::string_view take_through(char last) {
    const size_t end = rest_.find(last);
    if (end == rest_.npos) refuse();
    return take_prefix(end + 1).substr(0, end);
  }

  void apply(std::string_view name, size_t count) {
    const Arithmetic* function = Arithmetic::named(name);
    if (function == nullptr || (function->arity != 0 && function->arity != count)) refuse();
    terms_.push_back({function, count});
  }

  void add_variable(std::string_view name) {
    const std::optional<size_t> variable = lookup_(name);
    if (!variable) refuse();
    terms_.push_back({.variable = variable});
  }

  /// Reads "A if CONDITION else B", or a plain expression.
  void read_choice() {
    if (++depth_ > kMaxDepth) refuse();
    const ptrdiff_t first = std::ssize(terms_);
    read_from(0);
    if (take("if ")) {
      const ptrdiff_t condition = std::ssize(terms_);
      read_from(0);
      std::rotate(terms_.begin() + first, terms_.begin() + condition, terms_.end());
      expect("else ");
      read_choice();
      apply("sym_ite", 3);
    }
    --depth_;
  }

  /// Reads an expression whose operators bind at least as tightly as `precedence`.
  void read_from(int precedence) {
    if (++depth_ > kMaxDepth) refuse();
    read_operand();
    std::vector<Term> compared;
    while (take("")) {
      const auto* infix = std::ranges::find_if(
          kInfixes, [&](const Infix& each) { return rest_.starts_with(each.sign); });
      if (infix == kInfixes.end() || infix->precedence < precedence) break;
      expect(infix->sign);
      // In Python, "a < b < c" means "a < b and b < c".
      const bool is_chained = infix->precedence == kComparison && !compared.empty();
      if (is_chained) terms_.insert(terms_.end(), compared.begin(), compared.end());
      if (terms_.size() > 2 * text_.size()) refuse();
      const ptrdiff_t right = std::ssize(terms_);
      read_from(infix->sign == "**" ? kSignPrecedence : infix->precedence + 1);
      if (infix->precedence == kComparison) compared.assign(terms_.begin() + right, terms_.end());
      apply(infix->function, 2);
      if (is_chained) apply("and", 2);
    }
    --depth_;
  }

  void read_operand() {
    if (take("(")) {
      read_choice();
      expect(")");
    } else if (take("not ")) {
      read_from(kNotPrecedence);
      apply("not", 1);
    } else if (take("-")) {
      read_from(kSignPrecedence);
      apply("neg", 1);
    } else if (take("Symbol('")) {
      add_variable(take_through('\''));
      take_through(')');
    } else if (rest_.starts_with("L[")) {
      read_source();
    } else if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) {
      read_number();
    } else {
      read_word();
    }
  }

  /// Reads a path from the arguments, such as "L['batch'].mask.size()[0]".
  void read_source() {
    const std::string_view whole = rest_;
    rest_.remove_prefix(1);
    while (rest_.starts_with('[') || rest_.starts_with('.')) {
      if (rest_.starts_with('[')) {
        take_through(']');
        continue;
      }
      take_word();
      if (rest_.starts_with("()")) rest_.remove_prefix(2);
    }
    add_variable(whole.substr(0, whole.size() - rest_.size()));
  }

  void read_number() {
    const char* end = rest_.data() + rest_.size();
    int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(std::to_address(rest_.begin()), end, whole);
    const auto as_real = std::from_chars(std::to_address(rest_.begin()), end, real);
    if (as_real.ec != std::errc()) refuse();
    const bool is_whole = as_whole.ec == std::errc() && as_whole.ptr == as_real.ptr;
    terms_.push_back({.number = is_whole ? c10::Scalar(whole) : c10::Scalar(real)});
    rest_ = {as_real.ptr, end};
  }

  void read_word() {
    const std::string_view word = take_word();
    if (word == "True" || word == "False") return terms_.push_back({.number = word == "True"});
    if (word == "math.inf" || word == "inf" || word == "int_oo")
      return terms_.push_back({.number = std::numeric_limits<double>::infinity()});
    expect("(");
    size_t count = 0;
    do {
      read_choice();
      ++count;
    } while (take(","));
    expect(")");
    apply(word, count);
  }

  std::string_view text_, rest_;
  Lookup lookup_;
  std::vector<Term>& terms_;
  int depth_ = 0;
};

Expression::Expression(std::string_view text, Lookup lookup) {
  Parser(text, lookup, terms_).read_all();
  for (const Term& term : terms_) {
    if (term.variable) variables_.push_back(*term.variable);
  }
  std::ranges::sort(variables_);
  variables_.erase(std::ranges::unique(variables_).begin(), variables_.end());
}

c10::Scalar Expression::operator()(std::span<const c10::Scalar> values) const {
  c10::SmallVector<c10::Scalar, 8> results;
  for (const Term& term : terms_) {
    if (term.function == nullptr) {
      results.push_back(term.variable ? values[*term.variable] : term.number);
      continue;
    }
    const c10::Scalar result = (*term.function)({results.end() - term.count, term.count});
    results.pop_back_n(term.count);
    results.push_back(result);
  }
  return results.back();
}

}  // namespace blockgraph::detail::inline exported
