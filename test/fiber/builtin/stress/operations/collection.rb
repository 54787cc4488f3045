# frozen_string_literal: true

# Objects that only a parked fiber's stacks refer to must survive the GC.
class Stress
  errands collect_garbage: 1, hold_objects: 50, call_c_block: 1

  Pages = Struct.new(:source) do
    def each(&) = source.call(&)
  end

  private

  def collect_garbage = @random.rand(40).zero? && GC.respond_to?(:compact) ? GC.compact : minor_gc

  # The new strings take the slots that were freed.
  def minor_gc
    GC.start(full_mark: false)
    Array.new(2000) { +"junk" }
  end

  def hold_objects
    number = @random.rand(1 << 30)
    held = [number.to_s, [number], { number => "#{number}!" }]
    nap
    check held == [number.to_s, [number], { number => "#{number}!" }], "a parked fiber's objects changed"
  end

  # Enumerable#sum keeps its total on this fiber's machine stack, where the caller of its
  # block writes. Three collections make this fiber old. It must not leave before the caller.
  def call_c_block
    pages = Pages.new(lambda do |&block|
      elsewhere { 6.times { |page| nap && minor_gc && block.call("p#{page} ") } }.pop
    end)
    check shielded { pages.sum("") } == "p0 p1 p2 p3 p4 p5 ", "a C block's state was collected"
  end
end
