package answer

import (
	"encoding/json"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"math/big"
	"net/netip"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/structpb"
)

type (
	point   struct{ X, Y int }
	grid    struct{ Cells map[point]int }
	picky   map[point]int
	pickyV2 map[point]int
)

func (picky) MarshalJSON() ([]byte, error)            { return nil, io.EOF }
func (pickyV2) MarshalJSONTo(*jsontext.Encoder) error { return io.EOF }

func TestCheckTypeRefusesWhatJSONCannotHold(t *testing.T) {
	for name, err := range map[string]error{
		"a function":                       CheckType[func()](),
		"struct keys":                      CheckType[map[point]int](),
		"boolean keys":                     CheckType[map[bool]int](),
		"a map in an array":                CheckType[[1]grid](),
		"an embedded map":                  CheckType[struct{ grid }](),
		"behind a pointer":                 CheckType[*struct{ Done chan int }](),
		"in a slice":                       CheckType[[]grid](),
		"in a map's values":                CheckType[map[string]*grid](),
		"an error":                         CheckType[struct{ Err error }](),
		"any message":                      CheckType[proto.Message](),
		"a tag behind a pointer":           CheckType[*formatted](),
		"a tag in a slice":                 CheckType[[]formatted](),
		"an embedded message":              CheckType[extended](),
		"a pointer to an embedded message": CheckType[*extended](),
		"a dynamic message":                CheckType[*dynamicpb.Message](),
		"text that cannot be read":         CheckType[struct{ Label label }](),
		"omitted when empty": CheckType[struct {
			Cells map[point]int `json:",omitempty"`
		}](),
	} {
		if err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}

func TestCheckTypeAcceptsWhatMayBeStored(t *testing.T) {
	type skipping struct {
		_       map[point]int
		Skipped map[point]int `json:"-"`
		Next    *skipping
	}
	for name, err := range map[string]error{
		"anything":                CheckType[any](),
		"a message":               CheckType[*structpb.Struct](),
		"messages in a struct":    CheckType[struct{ All []*structpb.Struct }](),
		"integer keys":            CheckType[map[time.Duration]time.Time](),
		"text keys":               CheckType[map[netip.Addr]int](),
		"fields that are skipped": CheckType[skipping](),
		"no valid zero value":     CheckType[struct{ Size size }](),
		"its own decoding":        CheckType[variant](),
		"its own encoding":        CheckType[picky](),
		"its own v2 encoding":     CheckType[pickyV2](),
	} {
		if err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

// A size has no valid zero value.
type size int

func (s size) MarshalText() ([]byte, error) { return []byte{"SML"[s-1]}, nil }

func (s *size) UnmarshalText(text []byte) error {
	*s = size(strings.Index("SML", string(text)) + 1)
	return nil
}

type formatted struct {
	Until time.Time `json:"until,format:unix"`
}

// A variant chooses the type of its field as it decodes.
type variant struct{ Value fmt.Stringer }

func (v *variant) UnmarshalJSON(text []byte) error {
	var fields struct{ Value time.Duration }
	err := json.Unmarshal(text, &fields)
	v.Value = fields.Value
	return err
}

func TestStoreValueFindsMethodsOnPointers(t *testing.T) {
	type balance struct{ Amount big.Int }
	_, got, err := StoreValue(balance{*big.NewInt(7)}, 1<<10)
	if err != nil || got.Amount.Int64() != 7 {
		t.Errorf("got %v, %v; want 7", &got.Amount, err)
	}
}

type extended struct {
	*structpb.Struct
	Note string
}

// A label can be written as text, but not read.
type label int

func (label) MarshalText() ([]byte, error) { return []byte("new"), nil }
