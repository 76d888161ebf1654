#include <commitllm.h>
