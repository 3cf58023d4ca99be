"""Find how long ranks waited for one another, what they drew meanwhile, and who made them wait.

In each host's task:

calls        finds the kernels and MPI calls that communicate, and their channels.
lanes        sorts them into lanes, and keeps a sample of bounded size.
pace         measures how each rank spends the rest of its time.
summary      runs those steps, and measures the calls' energy.

For the whole job:

job          joins the hosts' summaries.
pairing      finds which calls of two lanes belong together, and how far apart their clocks are.
meetings     gathers the calls of each collective. The shortest of them came last.
arrivals     times messages, and collectives that a rank may leave before others have joined.
costs        turns waits into joules, with their errors.
blame        follows each wait back to the rank whose own work was late.
stragglers   decides whether any rank is to be named, why it is late, and what mending that would save.
advice       puts that into words.
tables       runs those steps, and makes the result's tables.

A *member* is a process, or one GPU of a process that communicates from several. A *channel* is the calls that may
belong together, such as one group's all-reduces, and a *lane* is one member's calls on one channel. A call's time is
*exposed* while its GPU has no other work. Only that time costs anything, so only that is counted as waiting.
"""
