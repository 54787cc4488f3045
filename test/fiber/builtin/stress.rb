# frozen_string_literal: true

# Usage: [MIX="NAME... -NAME..."] [TIME_SLICE=SECONDS] ruby stress.rb [OPERATIONS [SEED]]
# Mixes every kind of wait and cancellation at random, and checks that nothing
# is lost, doubled or left behind. The seed fixes the choices, not the timing.
# MIX picks or leaves out operations, or whole files of stress/operations.
require_relative "stress/watchdog"
require_relative "stress/batch"
Dir.glob("operations/*.rb", base: "#{__dir__}/stress") { require_relative "stress/#{_1}" }

def footprint
  GC.start
  [Dir.children("/dev/fd").size, `ps -o rss= -p #{Process.pid}`.to_i]
end

operations = Integer(ARGV.fetch(0, 100_000))
batches = (operations / 20_000).clamp(2..)
size = operations / batches
seed = Integer(ARGV.fetch(1) { Random.new_seed % 1_000_000 })
mix = Stress.mix(ENV.fetch("MIX", "").split)
slice = ENV.fetch("TIME_SLICE", "")
$stdout.sync = true
puts "seed #{seed}"

Watchdog.new(20 * Float(ENV.fetch("RUBY_TEST_TIMEOUT_SCALE", 1))).watch do |watchdog|
  scheduler = Fiber.set_scheduler(:builtin)
  scheduler.time_slice = Float(slice) unless slice.empty?
  stress = Stress.new(scheduler, watchdog, mix, seed)
  samples = Array.new(batches) do |batch|
    stress.run_batch(size)
    footprint.tap do |descriptors, memory|
      puts "#{(batch + 1) * size} operations, #{descriptors} descriptors, #{memory} KiB" if ((batch + 1) % (batches / 10).clamp(1..)).zero?
    end
  end
  abort "stress: descriptors leak" if samples.last.first > samples.first.first
  # The heap takes some batches to settle, and a sanitizer holds on to freed memory.
  abort "stress: memory grows" if batches >= 100 && samples.last.last > samples[batches / 2].last * 1.15
end
puts "ok"
