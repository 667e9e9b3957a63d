// The checks of these two come first and stay empty: bit sets are in the innermost loops of masks,
// and lists hold the cache of rules, which must not be left half changed.
#include <cpp/support/container.h>
#include <cpp/support/dynamic_bitset.h>
#include <framework/grammar/xgrammar/stopping.h>

#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(x) while (::xgrammar::check_own_stop()) XGRAMMAR_ICHECK(x)
