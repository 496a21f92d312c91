#include "api/params/suggest.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "core/common.h"

enum { LONGEST_COMPARED = 64, MOST_EDITS = 3 };

static bool same_letter(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* How many insertions, deletions, changes and swaps of neighbours turn `a` into `b`, ignoring case. Only
 * LONGEST_COMPARED bytes of each count, from where the two first differ. */
static size_t edit_distance(const char *a, const char *b)
{
    while (*a && same_letter(*a, *b))
        a++, b++;
    const size_t rows = strnlen(a, LONGEST_COMPARED);
    const size_t columns = strnlen(b, LONGEST_COMPARED);
    uint8_t cost[LONGEST_COMPARED + 1][LONGEST_COMPARED + 1] = {{0}};
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t least = i + j;
            if (i > 0 && j > 0) {
                least = qd_min_size(cost[i - 1][j], cost[i][j - 1]) + 1;
                least = qd_min_size(least, cost[i - 1][j - 1] + (same_letter(a[i - 1], b[j - 1]) ? 0U : 1U));
            }
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                least = qd_min_size(least, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (uint8_t)least;
        }
    }
    return cost[rows][columns];
}

bool qd_suggestion_offer(qd_suggestion *suggestion, const char *name)
{
    size_t distance = edit_distance(suggestion->word, name);
    /* Any more edits than one for every three letters would make most short words a miss of some name. A path's first
     * slash and a flag's dashes are no letters. */
    const size_t letters = strnlen(suggestion->word + strspn(suggestion->word, "-/"), LONGEST_COMPARED);
    const size_t most_edits = qd_min_size(letters / 3, MOST_EDITS);
    /* From here on an edit counts 2. A word of four or more letters that is part of the name, as "bits" is of
     * "num_bits", counts 3, so that only a name one edit away comes before it. */
    const bool is_part = distance > 1 && letters >= 4 && strcasestr(name, suggestion->word);
    const bool is_near = is_part || distance <= most_edits;
    distance = is_part ? 3 : 2 * distance;

    const size_t used = strlen(suggestion->list);
    snprintf(suggestion->list + used, sizeof suggestion->list - used, "%s%s", used ? ", " : "", name);
    if (!is_near || (suggestion->nearest && distance >= suggestion->distance))
        return false;
    suggestion->nearest = name;
    suggestion->distance = distance;
    return true;
}
