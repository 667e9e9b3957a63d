// Compiled into each plug-in, and not into the library. `open_plugin` compares it with its own.
#include "framework/core/plugins.h"

BACKSPOOL_PLUGIN_ENTRY const char* backspool_plugin_stamp() { return BACKSPOOL_PLUGIN_STAMP; }
