# Joins this folder into one HTML page, and writes the page and its Content-Security-Policy as C source:
#     cmake -DOUTPUT=page.c -P assemble.cmake
# With the script and the style inline, / is the only route of the page that must be served without a token. The policy
# allows that script and that style by their hashes, and no others.
cmake_minimum_required(VERSION 3.22)

# Content-Security-Policy wants a hash in base64, and CMake gives hexadecimal.
function(policy_hash text result)
    string(SHA256 digest "${text}")
    string(TOUPPER ${digest} digest)
    execute_process(COMMAND echo ${digest} COMMAND basenc --base16 --decode COMMAND base64
                    OUTPUT_VARIABLE encoded OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    set(${result} "'sha256-${encoded}'" PARENT_SCOPE)
endfunction()

set(SCRIPT "\"use strict\";\n")
foreach(part dom api charts calibrator session compare calls main)
    file(READ ${CMAKE_CURRENT_LIST_DIR}/${part}.js text)
    string(APPEND SCRIPT "${text}")
endforeach()
file(READ ${CMAKE_CURRENT_LIST_DIR}/style.css STYLE)
file(READ ${CMAKE_CURRENT_LIST_DIR}/index.html page)
string(REPLACE "@STYLE@" "${STYLE}" page "${page}")
string(REPLACE "@SCRIPT@" "${SCRIPT}" page "${page}")

set(INPUT ${OUTPUT}.html)
set(HEADER server/server.h)
set(NAME qd_page_html)
file(WRITE ${INPUT} "${page}")
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/Embed.cmake)

policy_hash("${SCRIPT}" script_hash)
policy_hash("${STYLE}" style_hash)
file(APPEND ${OUTPUT} "const char qd_page_policy[] = \"default-src 'none'; script-src ${script_hash}; \
style-src ${style_hash}; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
frame-ancestors 'none'; require-trusted-types-for 'script'\";\n")
