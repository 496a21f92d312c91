#ifndef QUANTD_EXPORT_H
#define QUANTD_EXPORT_H

/* Marks the functions that libquantd exports and keeps working. Every other symbol is hidden. */
#ifdef __cplusplus
#define QD_API extern "C" __attribute__((visibility("default")))
#else
#define QD_API __attribute__((visibility("default")))
#endif

#endif
