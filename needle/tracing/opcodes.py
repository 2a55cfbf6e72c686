"""The versions of CPython, and the instructions of theirs, that jit is known to read correctly.

To add a version, check what its new and changed instructions look up, and run `scripts/pythons`.
"""

import sys

TESTED_VERSIONS = (3, 11), (3, 12), (3, 13), (3, 14), (3, 15)

LOCALS = {
    "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_AND_CLEAR", "LOAD_DEREF", "LOAD_CLASSDEREF",
    "LOAD_FROM_DICT_OR_DEREF",
}  # fmt: skip
GLOBALS = {
    "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL",
}  # fmt: skip
ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
FILLERS = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_OTHER_LOOK_UPS = {"IMPORT_NAME", "IMPORT_FROM", "LOAD_SUPER_ATTR", "MATCH_CLASS"}
# These look up nothing but special methods, and use only constants and what is on the stack.
_ON_THE_STACK = {
    # Frames and variables
    "RESUME", "MAKE_CELL", "COPY_FREE_VARS", "LOAD_CLOSURE", "LOAD_LOCALS", "STORE_FAST",
    "STORE_DEREF", "STORE_NAME", "DELETE_FAST", "DELETE_DEREF", "DELETE_NAME", "POP_TOP", "COPY",
    "SWAP", "RETURN_VALUE", "RETURN_CONST", "KW_NAMES", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE",
    "LOAD_BUILD_CLASS", "SETUP_ANNOTATIONS", "CALL_INTRINSIC_1", "CALL_INTRINSIC_2",
    # Constants and operators
    "LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_ASSERTION_ERROR", "UNARY_INVERT", "UNARY_NEGATIVE",
    "UNARY_NOT", "UNARY_POSITIVE", "TO_BOOL", "BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP",
    "BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "BINARY_SLICE", "STORE_SLICE",
    # Containers and strings
    "BUILD_LIST", "BUILD_TUPLE", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SLICE",
    "LIST_APPEND", "LIST_EXTEND", "LIST_TO_TUPLE", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_MERGE",
    "DICT_UPDATE", "UNPACK_SEQUENCE", "UNPACK_EX", "GET_LEN", "MATCH_KEYS", "MATCH_MAPPING",
    "MATCH_SEQUENCE", "BUILD_STRING", "FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC",
    "CONVERT_VALUE", "BUILD_INTERPOLATION", "BUILD_TEMPLATE",
    # Jumps
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_IF_TRUE_OR_POP",
    "JUMP_IF_FALSE_OR_POP",
    *(
        f"POP_JUMP{direction}_IF_{condition}"
        for direction in ("", "_FORWARD", "_BACKWARD")
        for condition in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    ),
    # Iterators and generators
    "GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "RETURN_GENERATOR", "YIELD_VALUE", "SEND",
    "END_SEND", "GET_YIELD_FROM_ITER", "CLEANUP_THROW",
    # Exceptions and `with`
    "RAISE_VARARGS", "RERAISE", "PUSH_EXC_INFO", "POP_EXCEPT", "CHECK_EXC_MATCH", "CHECK_EG_MATCH",
    "PREP_RERAISE_STAR", "BEFORE_WITH", "LOAD_SPECIAL", "WITH_EXCEPT_START",
}  # fmt: skip
KNOWN = LOCALS | GLOBALS | ATTRIBUTES | CALLS | _OTHER_LOOK_UPS | _ON_THE_STACK


def is_tested_python() -> bool:
    return sys.implementation.name == "cpython" and sys.version_info[:2] in TESTED_VERSIONS
