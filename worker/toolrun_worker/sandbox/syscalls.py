"""System call numbers, and a ctypes wrapper for the system calls that Python does not expose.

A test compares the numbers of both architectures with the kernel's headers.
"""

from __future__ import annotations

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

# Each entry is "<name>:<x86-64 number>:<arm64 number>". A dash means that the architecture lacks the system call.
_SYSCALL_TABLE = """
    read:0:63 write:1:64 open:2:- close:3:57 stat:4:- fstat:5:80 lstat:6:- poll:7:- lseek:8:62 mmap:9:222
    mprotect:10:226 munmap:11:215 brk:12:214 rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139
    ioctl:16:29 pread64:17:67 pwrite64:18:68 readv:19:65 writev:20:66 access:21:- pipe:22:- select:23:-
    sched_yield:24:124 mremap:25:216 msync:26:227 mincore:27:232 madvise:28:233 dup:32:23 dup2:33:-
    pause:34:- nanosleep:35:101 getitimer:36:102 alarm:37:- setitimer:38:103 getpid:39:172 sendfile:40:71
    socket:41:198 connect:42:203 accept:43:202 sendto:44:206 recvfrom:45:207 sendmsg:46:211 recvmsg:47:212
    shutdown:48:210 bind:49:200 listen:50:201 getsockname:51:204 getpeername:52:205 socketpair:53:199
    setsockopt:54:208 getsockopt:55:209 clone:56:220 fork:57:- vfork:58:- execve:59:221 exit:60:93
    wait4:61:260 kill:62:129 uname:63:160 fcntl:72:25 flock:73:32 fsync:74:82 fdatasync:75:83 truncate:76:45
    ftruncate:77:46 getdents:78:- getcwd:79:17 chdir:80:49 fchdir:81:50 rename:82:- mkdir:83:- rmdir:84:-
    creat:85:- link:86:- unlink:87:- symlink:88:- readlink:89:- chmod:90:- fchmod:91:52 chown:92:-
    fchown:93:55 lchown:94:- umask:95:166 gettimeofday:96:169 getrlimit:97:163 getrusage:98:165
    sysinfo:99:179 times:100:153 getuid:102:174 getgid:104:176 setuid:105:146 setgid:106:144 geteuid:107:175
    getegid:108:177 setpgid:109:154 getppid:110:173 getpgrp:111:- setsid:112:157 setreuid:113:145
    setregid:114:143 getgroups:115:158 setgroups:116:159 setresuid:117:147 getresuid:118:148
    setresgid:119:149 getresgid:120:150 getpgid:121:155 setfsuid:122:151 setfsgid:123:152 getsid:124:156
    capget:125:90 capset:126:91 rt_sigpending:127:136 rt_sigtimedwait:128:137 rt_sigqueueinfo:129:138
    rt_sigsuspend:130:133 sigaltstack:131:132 mknod:133:- statfs:137:43 fstatfs:138:44 getpriority:140:141
    setpriority:141:140 sched_setparam:142:118 sched_getparam:143:121 sched_setscheduler:144:119
    sched_getscheduler:145:120 sched_get_priority_max:146:125 sched_get_priority_min:147:126
    sched_rr_get_interval:148:127 mlock:149:228 munlock:150:229 mlockall:151:230 munlockall:152:231
    pivot_root:155:41 prctl:157:167 arch_prctl:158:- setrlimit:160:164 mount:165:40 umount2:166:39
    gettid:186:178 readahead:187:213 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7 getxattr:191:8
    lgetxattr:192:9 fgetxattr:193:10 listxattr:194:11 llistxattr:195:12 flistxattr:196:13 removexattr:197:14
    lremovexattr:198:15 fremovexattr:199:16 tkill:200:130 time:201:- futex:202:98 sched_setaffinity:203:122
    sched_getaffinity:204:123 epoll_create:213:- getdents64:217:61 set_tid_address:218:96
    restart_syscall:219:128 fadvise64:221:223 timer_create:222:107 timer_settime:223:110
    timer_gettime:224:108 timer_getoverrun:225:109 timer_delete:226:111 clock_gettime:228:113
    clock_getres:229:114 clock_nanosleep:230:115 exit_group:231:94 epoll_wait:232:- epoll_ctl:233:21
    tgkill:234:131 mbind:237:235 set_mempolicy:238:237 get_mempolicy:239:236 waitid:247:95
    inotify_init:253:- inotify_add_watch:254:27 inotify_rm_watch:255:28 openat:257:56 mkdirat:258:34
    mknodat:259:33 fchownat:260:54 newfstatat:262:79 unlinkat:263:35 renameat:264:38 linkat:265:37
    symlinkat:266:36 readlinkat:267:78 fchmodat:268:53 faccessat:269:48 pselect6:270:72 ppoll:271:73
    set_robust_list:273:99 splice:275:76 tee:276:77 sync_file_range:277:84 utimensat:280:88
    epoll_pwait:281:22 signalfd:282:- timerfd_create:283:85 eventfd:284:- fallocate:285:47
    timerfd_settime:286:86 timerfd_gettime:287:87 accept4:288:242 signalfd4:289:74 eventfd2:290:19
    epoll_create1:291:20 dup3:292:24 pipe2:293:59 inotify_init1:294:26 preadv:295:69 pwritev:296:70
    rt_tgsigqueueinfo:297:240 recvmmsg:299:243 prlimit64:302:261 sendmmsg:307:269 setns:308:268 getcpu:309:168
    kcmp:312:272 sched_setattr:314:274 sched_getattr:315:275 renameat2:316:276 seccomp:317:277 getrandom:318:278
    memfd_create:319:279 execveat:322:281 membarrier:324:283 mlock2:325:284 copy_file_range:326:285 preadv2:327:286
    pwritev2:328:287 pkey_mprotect:329:288 pkey_alloc:330:289 pkey_free:331:290 statx:332:291 rseq:334:293
    pidfd_send_signal:424:424 pidfd_open:434:434 close_range:436:436 faccessat2:439:439 epoll_pwait2:441:441
    mount_setattr:442:442 landlock_create_ruleset:444:444 landlock_add_rule:445:445
    landlock_restrict_self:446:446 futex_waitv:449:449 fchmodat2:452:452
"""
# Maps `uname -m` to the column in `_SYSCALL_TABLE` and to the AUDIT_ARCH_* value that seccomp reports.
_ARCHITECTURES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}


def get_syscall_numbers(architecture: str) -> dict[str, int | None]:
    """Map each system call name to its number on `architecture`, or to None if it does not exist there."""
    column = _ARCHITECTURES[architecture][0]
    rows = (row.split(":") for row in _SYSCALL_TABLE.split())
    return {row[0]: None if row[column] == "-" else int(row[column]) for row in rows}


SYSCALL_NUMBERS = get_syscall_numbers(os.uname().machine)
AUDIT_ARCH = _ARCHITECTURES[os.uname().machine][1]

# Unlike `CDLL`, `PyDLL` holds the GIL during a call, which a raw `clone` requires.
libc = ctypes.PyDLL(None, use_errno=True)
_libc_syscall = libc.syscall
_libc_syscall.restype = ctypes.c_long
# An integer that is passed as a pointer sets all 64 bits of its register.
_libc_syscall.argtypes = [ctypes.c_void_p] * 7


def syscall(name: str, *arguments: object, filename: str | None = None) -> int:
    """Make the system call `name` and return its result. On failure, raise `OSError` with `name` and `filename`."""
    encoded_arguments = [os.fsencode(argument) if isinstance(argument, str) else argument for argument in arguments]
    result: int = _libc_syscall(SYSCALL_NUMBERS[name], *encoded_arguments, *[0] * (6 - len(encoded_arguments)))
    if result < 0:
        error_code = ctypes.get_errno()
        raise OSError(error_code, f"{name}: {os.strerror(error_code)}", filename)
    return result


def prctl(option: int, value: int) -> None:
    """Set the process attribute `option`, one of the `PR_SET_*` constants, to `value`."""
    syscall("prctl", option, value)
