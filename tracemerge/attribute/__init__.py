"""Attribute one host's energy to its single calls. Arrays in, arrays out, no I/O. docs/method.md gives the equations.

assign/device_work.py   sorts each sensor's kernels into classes (assign/spans.py does so with no device trace)
fit/                    fits each class's power to the sensor's readings
prior/                  predicts kernels' power from similar ones, for where the readings cannot tell them apart
assign/energy.py        runs the fit and the next two steps for one sensor, in `fit_sensor` and `energy_from`
assign/split.py         gives each call its joules: its class's power, corrected by the residuals
fit/covariance.py       turns the fit's covariance into the variance of any sum of calls
bounds.py               turns variances into 95% bounds, once `totals` has summed them
"""
