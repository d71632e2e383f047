#ifndef SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_
#define SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_

#include <stdexcept>
#include <string>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"
#include "pybind11/pybind11.h"

namespace shardline {

// Options come from Python in Protobuf's text format.
template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) {
    throw std::invalid_argument("cannot parse the options " + text);
  }
  return message;
}

// Messages go to Python as dicts that have every field.
inline pybind11::dict ToDict(const google::protobuf::Message& message);

// `index` is -1 for a field that does not repeat. Enums become their names.
inline pybind11::object ToObject(const google::protobuf::Message& message,
                                 const google::protobuf::FieldDescriptor* field, int index) {
  namespace py = pybind11;
  using google::protobuf::FieldDescriptor;
  using google::protobuf::Reflection;
  const Reflection& reflection = *message.GetReflection();
  const auto get = [&](auto one, auto repeated) -> decltype(auto) {
    return index < 0 ? (reflection.*one)(message, field)
                     : (reflection.*repeated)(message, field, index);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return py::int_(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
    case FieldDescriptor::CPPTYPE_INT64:
      return py::int_(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return py::float_(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case FieldDescriptor::CPPTYPE_BOOL:
      return py::bool_(get(&Reflection::GetBool, &Reflection::GetRepeatedBool));
    case FieldDescriptor::CPPTYPE_STRING:
      return py::str(get(&Reflection::GetString, &Reflection::GetRepeatedString));
    case FieldDescriptor::CPPTYPE_ENUM:
      return py::str(std::string(get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name()));
    default:
      return ToDict(index < 0 ? reflection.GetMessage(message, field)
                              : reflection.GetRepeatedMessage(message, field, index));
  }
}

inline pybind11::dict ToDict(const google::protobuf::Message& message) {
  namespace py = pybind11;
  py::dict fields;
  for (int number = 0; number < message.GetDescriptor()->field_count(); ++number) {
    const google::protobuf::FieldDescriptor* field = message.GetDescriptor()->field(number);
    const py::str name(std::string(field->name()));
    if (!field->is_repeated()) {
      fields[name] = ToObject(message, field, -1);
      continue;
    }
    py::list items;
    for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index) {
      items.append(ToObject(message, field, index));
    }
    fields[name] = items;
  }
  return fields;
}

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_OPTIONS_H_
