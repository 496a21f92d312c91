/* qd_print_unsigned is declared in number_text.h. */
#include "api/formats/text/number_text.h"
