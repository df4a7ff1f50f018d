/* Calls a function without inlining it: the compiler cannot see through the pointer, but still checks the arguments. */
#ifndef FASTADAFACTOR_APART_H
#define FASTADAFACTOR_APART_H

#define apart(function, ...) (({ __typeof__(&*function) hidden = function; __asm__("" : "+r"(hidden)); hidden; })(__VA_ARGS__))

#endif
