#include "tests/api/formats/fixture.h"

FORMAT_SUITE(csv);

static void expect_csv(const char *text, const char *expected)
{
    const qd_tensor tensor = tensor_in(bytes_of(text));
    cr_expect_str_eq(tensor_text(&tensor), expected, "%s gave %s", text, tensor_text(&tensor));
}

Test(csv, one_matrix_in_many_forms)
{
    const char *const forms[] = {
        "1.5,-2\r3,4\r",
        "1.5,-2\r\r\n3,4\r\r\n\x1A",
        "  1.5   -2 \n 3 4",
        "1,5\t-2\n3\t4",
        "1.5,\t-2\n3,\t4",
        "1.5,-2,\n3,4,\n",
        "1.5;-2;;\n;;;\n3;4;;\n",
        "\"1,5\", \"-2\"\n\"\",\"\"\n \" 3 \" ,4",
        "+1.50,\xE2\x88\x92\x32\n3.,.4E1",
        "0.15D+01 -0.2D+01\n3 4",
        "1.5\xC2\xA0,-2\n\xC2\xA0\x33,4",
        "\xC2\xA0\n1.5,-2\n3,4",
        "sep=;\na;b\n1,5;-2\n3;4",
        "Layer 3; weights\nsaved 2024-01-05\n\na,b\n1.5,-2\n3,4",
        "Weights,\n2024-01-05,\n1.5,-2\n  # note, 5\n3,4",
        "\"a \"\"b\"\", 1\",\"two\nlines\"\n1.5,-2\n3,4",
        "Gr\xF6\xDF\x65,info\n1.5,-2\n3,4",
        "\"\",\"V1\",\"V2\"\n\"1\",1.5,-2\n\"2\",3,4",
        "\t0\t1\nrow a\t1.5\t-2\nrow b\t3\t4",
        ",0.25,0.5\n0,1.5,-2\n1,3,4",
        ",0,1\n7,1.5,-2\n3,3,4",
        ",2020,2010\n0,1.5,-2\n1,3,4",
        ",1,2\n1,1.5,-2\n2,3,4",
        ",,5,7\n3,a,1.5,-2\n3,b,3,4",
        "Title\n,0,1\n0,1.5,-2\n1,3,4",
        ",a,b\nindex,,\n0,1.5,-2\n1,3,4",
        ",a,b\n,1.5,-2\n,3,4",
        ",-0.5,0.5\n0.1,1.5,-2\n0.2,3,4",
        ",0.5,mean\n0.2,1.5,-2\n0.1,3,4",
        "\"\",\"0.5\",\"0.1\"\n\"0.2\",1.5,-2\n\"-1\",3,4",
        ",,0,1\n0,0,1.5,-2\n0,1,3,4",
        ",,a,a\n,,x,y\nlayer,step,,\n0,0,1.5,-2\n0,1,3,4",
        "\"V1\" \"V2\"\n\"2\" 1.5 -2\n\"7\" 3 4",
        "\"V1\" \"V2\"\n\"row a\" 1.5 -2\n\"row b\" 3 4",
        "\"a\";\"b\"\n\"1.5\";\"-2\";\n\"3\";\"4\";",
        "V1\tV2\ngene1\t1.5\t-2\ngene2\t3\t4",
        "\"Weights, first layer\"\n\"1,5\",-2\n\"3,0\",4",
    };
    for (size_t i = 0; i < QD_COUNT(forms); i++)
        expect_csv(forms[i], "[[1.5,-2.0],[3.0,4.0]]");
}

Test(csv, a_lone_row_or_column_is_a_vector)
{
    const char *const forms[] = {"1,2",      "1\n2\n", "layer 1\n1\n\n2",   ",0\n0,1\n1,2",
                                 "a b\n1 2", "1;\n2;", ",,0\n5,5,1\n5,6,2", "\"x\"\n\"1\" 1\n\"2\" 2"};
    for (size_t i = 0; i < QD_COUNT(forms); i++)
        expect_csv(forms[i], "[1.0,2.0]");
}

Test(csv, labels_may_count_down)
{
    expect_csv(",0.5\n0.3,1\n0.2,2\n0.1,3", "[1.0,2.0,3.0]");
}

Test(csv, numbers_are_not_dropped_as_labels_unless_something_shows_that_they_are)
{
    const char *const forms[] = {
        ",1,2\n3,4,5\n6,7,8",   ";1;2\n3;4;5\n6;7;8",      "\t1\t2\n3\t4\t5\n6\t7\t8", ",1,2\n1,4,5",
        ",1,2\n3.5,4,5\n6,7,8", ",1.5,-2\n3,4,5\n6,7,8",   ",0,2\n0,4,5\n6,7,8",       ",,2\n3,4,5\n6,7,8",
        ",NA,NA\n3,4,5\n6,7,8", "\"\",\"1\"\n\"3\",\"4\"",
    };
    for (size_t i = 0; i < QD_COUNT(forms); i++)
        expect_refusal(bytes_of(forms[i]), (delivery){0}, QD_UNREADABLE, "first cell of line 1 is empty");
    expect_refusal(bytes_of("Title\n,1,2\n3,4,5"), (delivery){0}, QD_UNREADABLE, "first cell of line 2 is empty");

    /* These are the two ways out that the error offers. */
    expect_csv("0,1,2\n3,4,5\n6,7,8", "[[0.0,1.0,2.0],[3.0,4.0,5.0],[6.0,7.0,8.0]]");
    expect_csv("4,5\n7,8", "[[4.0,5.0],[7.0,8.0]]");
}

Test(csv, a_first_row_of_numbers_is_data)
{
    expect_csv("0,1\n2,3", "[[0.0,1.0],[2.0,3.0]]");
    expect_csv("inf,nan\n2,3", "[[null,null],[2.0,3.0]]");
}

Test(csv, thousands_are_read_where_they_can_be_nothing_else)
{
    const char *const forms[] = {"\"1,234.5\",1", "1.234,5;1", "1 234,5;1", "1'234.5;1",
                                 "1\xE2\x80\xAF\x32\x33\x34,5\t1"};
    for (size_t i = 0; i < QD_COUNT(forms); i++)
        expect_csv(forms[i], "[1234.5,1.0]");
    expect_csv("1,234;1", "[1.234,1.0]");
    expect_csv("1.234;1", "[1.234,1.0]");
    expect_csv("\"1,234\",\"0,5\"", "[1.234,0.5]");
    expect_csv("\"1,234,567\",1", "[1234567.0,1.0]");
}

Test(csv, long_integers_stay_whole)
{
    expect_csv(",a\nx,2147483647\ny,-3", "[2147483647.0,-3.0]");
}

Test(csv, what_could_be_misread_is_refused)
{
    const char *const cases[][2] = {
        {"1,2\n3", "ragged: line 2 has 1 cell,"},
        {"1,2\n\n3,4,5", "ragged: line 3 has 3"},
        {"1 2\n3,4", "line 1, column 1"},
        {"1,2\n3;4", "ragged"},
        {"1,2,\n3,4,5", "line 1, column 3 is empty"},
        {"1,2,3\n3,4,", "line 2, column 3 is empty"},
        {"a,b,c\n1,2,\n3,4,", "line 2, column 3 is empty"},
        {"a,b\n,2\n3,4", "line 2, column 1 is empty"},
        {",-1.5,0\n0.5,1,3\n-4,2,6", "first cell of line 1 is empty"},
        {",0,-1.5\n0.5,1,3", "first cell of line 1 is empty"},
        {",1,2\n,3,4", "header or data"},
        {"a,2\n3,4", "'a' at line 1, column 1"},
        {"1,2\ntotal,4", "'total' at line 2"},
        {"50%\n1\n2", "'50%'"},
        {"$1.50,(2)\n1,2", "'$1.50'"},
        {"NA\n1\n2", "'NA'"},
        {"1,2\n#N/A,4\n5,6", "'#N/A' at line 2"},
        {"#N/A,#N/A\n5,6", "'#N/A' at line 1"},
        {"0x10,1", "'0x10'"},
        {"1,23-4,5", "--data-binary"},
        {"\"1,234\",5", "ambiguous"},
        {"1,234\t5.5", "ambiguous"},
        {"1.234;2,5", "ambiguous"},
        {"\"1,23,456\",1", "not a number"},
        {"1,500\n2,050", "one number or two"},
        {"V1 V2\n1 0.5 2\n2 1 3", "row names"},
        {"a,b\nx,1,2\n3,4,5", "'x' at line 2"},
        {",a,a\n,0,1\n0,1.5,-2", "second header"},
        {"   a  b\n0  5  6\n1  7  8", "row names"},
        {"a,b\n", "no row of numbers"},
        {"input=1&dtype=int8", "in the URL"},
        {"input=1,2,3", "in the URL"},
        {"weights.npy", "with the @"},
    };
    for (size_t i = 0; i < QD_COUNT(cases); i++)
        expect_refusal(bytes_of(cases[i][0]), (delivery){0}, QD_UNREADABLE, cases[i][1]);
}
