# Writes a file as C source:  cmake -DINPUT=file -DOUTPUT=file.c -DHEADER=api/x.h -DNAME=symbol -P Embed.cmake
# HEADER declares `extern const qd_bytes NAME`.
file(READ ${INPUT} digits HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
file(WRITE ${OUTPUT} "#include \"${HEADER}\"
static const uint8_t bytes[] = {${bytes}};
const qd_bytes ${NAME} = {bytes, sizeof bytes};
")
