// Calls hostline's handlers as XLA does, with every structure and code taken from XLA's own header.
#include <stdio.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#define TYPE(name, code) {name, XLA_FFI_DataType_##code}
static const struct {
  const char* name;
  XLA_FFI_DataType code;
} types[] = {
    TYPE("bool", PRED),
    TYPE("int8", S8),
    TYPE("int16", S16),
    TYPE("int32", S32),
    TYPE("int64", S64),
    TYPE("uint8", U8),
    TYPE("uint16", U16),
    TYPE("uint32", U32),
    TYPE("uint64", U64),
    TYPE("float16", F16),
    TYPE("float32", F32),
    TYPE("float64", F64),
    TYPE("bfloat16", BF16),
    TYPE("complex64", C64),
    TYPE("complex128", C128),
    TYPE("float8_e3m4", F8E3M4),
    TYPE("float8_e4m3", F8E4M3),
    TYPE("float8_e4m3fn", F8E4M3FN),
    TYPE("float8_e4m3b11fnuz", F8E4M3B11FNUZ),
    TYPE("float8_e4m3fnuz", F8E4M3FNUZ),
    TYPE("float8_e5m2", F8E5M2),
    TYPE("float8_e5m2fnuz", F8E5M2FNUZ),
    TYPE("float8_e8m0fnu", F8E8M0FNU),
};

static char message[4096];

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
  const int is_right = args->struct_size >= XLA_FFI_Error_Create_Args_STRUCT_SIZE &&
                       args->errc == XLA_FFI_Error_Code_INTERNAL;
  snprintf(message, sizeof message, "%s", is_right ? args->message : "a malformed error");
  return (XLA_FFI_Error*)message;
}

// The context is the stream.
static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = args->ctx;
  return args->struct_size >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE ? NULL : (XLA_FFI_Error*)message;
}

static const XLA_FFI_Api api = {
    .api_version = {.major_version = XLA_FFI_API_MAJOR, .minor_version = XLA_FFI_API_MINOR},
    .XLA_FFI_Error_Create = create_error,
    .XLA_FFI_Stream_Get = get_stream,
};

int agrees_on_the_version(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata = {.api_version = {.major_version = -1}, .traits = ~0u};
  XLA_FFI_Metadata_Extension extension = {{.type = XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_CallFrame frame = {.extension_start = &extension.extension_base, .api = &api};
  const XLA_FFI_Api_Version* version = &metadata.api_version;
  return !handler(&frame) && version->struct_size == XLA_FFI_Api_Version_STRUCT_SIZE &&
         version->major_version == XLA_FFI_API_MAJOR &&
         version->minor_version == XLA_FFI_API_MINOR && metadata.traits == 0;
}

// Takes a token and a 3 x 4 array through every stage. Returns the error's message, if any.
const char* run(XLA_FFI_Handler* handler, uint64_t key, const char* dtype, void* in, void* out,
                void* stream) {
  size_t type = 0;
  while (strcmp(types[type].name, dtype)) ++type;
  int64_t dims[] = {3, 4};
  XLA_FFI_Buffer token = {.dtype = XLA_FFI_DataType_TOKEN};
  XLA_FFI_Buffer arg = {.dtype = types[type].code, .data = in, .rank = 2, .dims = dims}, ret = arg;
  ret.data = out;
  XLA_FFI_Scalar scalar = {XLA_FFI_DataType_U64, &key};
  XLA_FFI_AttrType kind = XLA_FFI_AttrType_SCALAR;
  void *args[] = {&token, &arg}, *rets[] = {&token, &ret}, *attrs[] = {&scalar};
  XLA_FFI_CallFrame frame = {
      .api = &api,
      .ctx = stream,
      .args = {.size = 2, .args = args},
      .rets = {.size = 2, .rets = rets},
      .attrs = {.size = 1, .types = &kind, .attrs = attrs},
  };
  for (; frame.stage <= XLA_FFI_ExecutionStage_EXECUTE; ++frame.stage) {
    if (handler(&frame)) return message;
  }
  return NULL;
}
