#ifndef QUANTD_EXPORT_H
#define QUANTD_EXPORT_H

/* Marks the functions that libquantd exports and keeps working. Every other symbol is hidden. */
#define QD_API __attribute__((visibility("default")))

#endif
