"""The fields of MindIR that the converter reads, as protobuf classes."""

from shapeserve.protos import Schema

# Enums are read as integers, so that a value from a newer release is kept and can be named in a
# refusal.
_MESSAGES = {
    "Model": """1 ir_version string, 2 producer_name string, 5 model_version string, 7 graph Graph,
        8 functions Graph*, 10 little_endian bool, 12 primitives Primitive*""",
    "Graph": """1 node Node*, 2 name string, 3 parameter Tensor*, 5 input ValueInfo*,
        6 output ValueInfo*, 8 attribute Attribute*""",
    "Node": """1 input string*, 2 output string*, 3 name string, 4 op_type string,
        5 attribute Attribute*, 7 domain string""",
    "Primitive": "1 name string, 2 op_type string, 3 attribute Attribute*",
    "ValueInfo": "1 name string, 2 tensor Tensor*, 5 attr_info Attribute",
    "Tensor": """1 dims int64*, 2 data_type int32, 7 name string, 9 raw_data bytes,
        12 external_data ExternalData, 16 compression_type int32""",
    "ExternalData": "1 location string, 2 offset int64, 3 length int64",
    "Attribute": """1 name string, 2 f float, 3 i int64, 4 d double, 5 s bytes, 8 floats float*,
        9 doubles double*, 10 ints int64*, 11 strings bytes*, 12 tensors Tensor*,
        15 ref_attr_name string, 16 type int32, 17 values Attribute*""",
}

MindirModel = Schema("shapeserve.mindir", _MESSAGES, syntax="proto2")["Model"]
