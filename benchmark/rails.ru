# frozen_string_literal: true

# The Rails app of the library tests, set up for the engine that ENGINE names.
require_relative "engine"

app = Rack::Builder.parse_file(File.expand_path("../test/libraries/rails/config.ru", __dir__))
# With async, the requests of a thread share Thread.current.
ActiveSupport::IsolatedExecutionState.isolation_level = :fiber if Engine::NAME.start_with?("async", "falcon")

# Itsi calls `new` on the class that it is given.
class EngineScheduler
  def self.new = Engine::NAME.start_with?("async") ? Async::Scheduler.new : Engine.scheduler
end

run app
