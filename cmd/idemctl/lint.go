package main

import (
	"context"
	"flag"
	"strings"

	"github.com/idempotency/idempotency/internal/policy"
)

type lintReport struct {
	Guarded   []string `json:"guarded"`
	Unguarded []string `json:"unguarded"`
	Faults    []string `json:"faults"`
}

func (r lintReport) needsAttention() bool { return len(r.Faults) > 0 }

func (r lintReport) rows() [][]string {
	return append(append(labelled("guarded", r.Guarded), labelled("unguarded", r.Unguarded)...), labelled("fault", r.Faults)...)
}

func lint(flags *flag.FlagSet, env environment) action {
	protos := declareProtos(flags, env, declareNetwork(flags))
	return func(ctx context.Context, _ []string) (report, error) {
		policies, err := protos.policies(ctx)
		if err != nil {
			return nil, err
		}
		guarded, unguarded, err := policy.Audit(policies)
		// An empty list must not be null in JSON.
		r := lintReport{append([]string{}, guarded...), append([]string{}, unguarded...), []string{}}
		if joined, ok := err.(interface{ Unwrap() []error }); ok {
			for _, fault := range joined.Unwrap() {
				r.Faults = append(r.Faults, strings.ReplaceAll(fault.Error(), "\n", "; "))
			}
		} else if err != nil {
			r.Faults = append(r.Faults, err.Error())
		}
		return r, nil
	}
}
