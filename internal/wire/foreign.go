package wire

import "google.golang.org/grpc/status"

// Foreign converts between statuses and the errors of an RPC framework that the
// root package must not link. ext/connectidem sets it when it is initialised. It
// is not a guard's setting, because such errors also reach steps, clients and
// functions such as ReasonOf, which have no guard.
var Foreign = struct {
	// Status returns the status of err itself, without unwrapping it, or nil.
	Status func(err error) *status.Status
	// As is errors.As for an error with the status st, which wraps cause.
	As func(st *status.Status, cause error, target any) bool
}{
	Status: func(error) *status.Status { return nil },
	As:     func(*status.Status, error, any) bool { return false },
}

// ForeignStatus returns the status of the first foreign error in err. It does not
// look inside an error that has a gRPC status, since the outer one counts.
func ForeignStatus(err error) (st *status.Status) {
	if st = Foreign.Status(err); st != nil {
		return st
	}
	switch link := err.(type) { //nolint:errorlint // one link of the chain at a time
	case Coded:
	case interface{ Unwrap() error }:
		return ForeignStatus(link.Unwrap())
	case interface{ Unwrap() []error }:
		for i := 0; st == nil && i < len(link.Unwrap()); i++ {
			st = ForeignStatus(link.Unwrap()[i])
		}
	}
	return st
}
