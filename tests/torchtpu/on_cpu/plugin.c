// Lets TorchTPU load XLA's CPU backend in place of libtpu. Both are PJRT plugins, and three things differ:
// the number of devices, the names of the outputs' memory, and a count of chips that only a TPU's plugin has.
#include <dlfcn.h>
#include <stdlib.h>

#include "pjrt_c_api.h"

static const PJRT_Api *cpu;

static PJRT_Error *create_with_one_device(PJRT_Client_Create_Args *args) {
  PJRT_NamedValue count = {.struct_size = PJRT_NamedValue_STRUCT_SIZE, .type = PJRT_NamedValue_kInt64, .value_size = 1};
  count.name = "cpu_device_count";
  count.name_size = sizeof "cpu_device_count" - 1;
  count.int64_value = 1;
  args->create_options = &count;
  args->num_options = 1;
  return cpu->PJRT_Client_Create(args);
}

// The caller does not free these lists, and a test compiles too few programs for that to matter.
static PJRT_Error *name_output_memories(PJRT_Executable_OutputMemoryKinds_Args *args) {
  PJRT_Executable_NumOutputs_Args count = {.struct_size = PJRT_Executable_NumOutputs_Args_STRUCT_SIZE};
  count.executable = args->executable;
  PJRT_Error *error = cpu->PJRT_Executable_NumOutputs(&count);
  if (error) return error;
  const char **names = calloc(count.num_outputs + 1, sizeof *names);
  size_t *lengths = calloc(count.num_outputs + 1, sizeof *lengths);
  for (size_t output = 0; output < count.num_outputs; output++) {
    names[output] = "device";
    lengths[output] = sizeof "device" - 1;
  }
  args->num_outputs = count.num_outputs;
  args->memory_kinds = names;
  args->memory_kind_sizes = lengths;
  return NULL;
}

// The wheel has no header for the TPU topology extension. It is number 16, and its eleventh function counts chips.
struct ChipCount { size_t struct_size; const void *topology; int32_t chips; };
struct Topology { PJRT_Extension_Base base; void *earlier[10]; PJRT_Error *(*count)(struct ChipCount *); void *later[53]; };

static PJRT_Error *count_one_chip(struct ChipCount *args) {
  args->chips = 1;
  return NULL;
}

const PJRT_Api *GetPjrtApi(void) {
  static PJRT_Api adapted;
  static struct Topology topology = {.base = {.struct_size = sizeof(struct Topology), .type = 16}, .count = count_one_chip};
  const PJRT_Api *(*get_api)(void) = dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi");
  cpu = get_api();
  topology.base.next = cpu->extension_start;
  adapted = *cpu;
  adapted.extension_start = &topology.base;
  adapted.PJRT_Client_Create = create_with_one_device;
  adapted.PJRT_Executable_OutputMemoryKinds = name_output_memories;
  return &adapted;
}
