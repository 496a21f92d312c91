/* The life of the process, from its command line to its exit code. */
#ifndef QD_SERVER_DAEMON_H
#define QD_SERVER_DAEMON_H

int qd_daemon_main(int argc, char **argv);

#endif
